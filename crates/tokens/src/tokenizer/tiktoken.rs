//! Kimi's tokenizer: byte-pair encoding by the ranks in `tiktoken.model`, followed by a block of special ids.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};
use base64::prelude::{BASE64_STANDARD, Engine};
use dipper_checkpoint::{Config, read_text};

use super::{Added, Vocabulary, split};
use crate::settings::{TOKENIZER_CONFIG, added_tokens};
use crate::{Error, Result};

pub(super) const FILE: &str = "tiktoken.model";

/// How many special ids follow the last rank.
const SPECIAL_COUNT: u32 = 256;

type Token = Box<[u8]>;
type Ranks = HashMap<Token, u32>;

pub(super) struct TiktokenEncoder {
    /// A token's rank is its id. Every single byte has one.
    ranks: Ranks,
    /// Pattern `i` spells id `ranks.len() + i`.
    special: AhoCorasick,
}

impl TiktokenEncoder {
    pub(super) fn open(folder: &Path) -> Result<(Self, Vocabulary)> {
        let path = folder.join(FILE);
        let damaged = |problem: String| Error::file(&path, format!("{problem}; download the file again"));
        let text = read_text(&path)?;
        if let Some(problem) = dipper_checkpoint::recognise_foreign(text.as_bytes()) {
            return Err(Error::file(&path, problem));
        }
        let (ranks, mut bytes) = parse_ranks(&text).map_err(damaged)?;

        let mut named = added_tokens(&Config::read(folder.join(TOKENIZER_CONFIG))?)?;
        let count = ranks.len() as u32;
        // Only the config can tell that the file was cut at the end of a line.
        let first = named.first_key_value().map(|(&id, _)| id);
        if first != Some(count) {
            return Err(match first {
                Some(id) => {
                    damaged(format!("has {count} tokens, but the special ids in {TOKENIZER_CONFIG} begin at {id}"))
                }
                None => Error::file(&folder.join(TOKENIZER_CONFIG), "`added_tokens_decoder` names no special tokens"),
            });
        }
        let name = |id| named.remove(&id).map_or_else(|| format!("<|reserved_token_{id}|>"), |token| token.content);
        let spellings: Vec<String> = (count..count + SPECIAL_COUNT).map(name).collect();
        let special = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(&spellings)
            .map_err(|error| Error::file(&folder.join(TOKENIZER_CONFIG), error.to_string()))?;

        bytes.extend(spellings.iter().map(|spelling| spelling.as_bytes().into()));
        let added = spellings.into_iter().zip((count..).map(|id| Added { id, special: true })).collect();
        Ok((Self { ranks, special }, Vocabulary { bytes, added, adds_space: false }))
    }

    pub(super) fn encode(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        for part in split::parts(text) {
            self.append(part, &mut ids);
        }
        ids
    }

    /// Turns special spellings into their ids, and encodes what `prepare` makes of each stretch between them.
    pub(super) fn encode_special(&self, text: &str, prepare: fn(&str) -> Cow<'_, str>) -> Vec<u32> {
        let mut ids = Vec::new();
        for part in split::parts(text) {
            let mut start = 0;
            for found in self.special.find_iter(part) {
                self.append(&prepare(&part[start..found.start()]), &mut ids);
                ids.push(self.ranks.len() as u32 + found.pattern().as_u32());
                start = found.end();
            }
            self.append(&prepare(&part[start..]), &mut ids);
        }
        ids
    }

    fn append(&self, part: &str, ids: &mut Vec<u32>) {
        for piece in split::pieces(part).map(str::as_bytes) {
            match self.ranks.get(piece) {
                Some(&id) => ids.push(id),
                None => self.merge(piece, ids),
            }
        }
    }

    /// Starts from single bytes and joins the pair of lowest rank, the leftmost on a tie, until no pair is a token.
    fn merge(&self, piece: &[u8], ids: &mut Vec<u32>) {
        let length = piece.len();
        // By the offset at which a token starts: its end, or `None` once it has joined the one before; and that one.
        let mut ends: Vec<Option<usize>> = (1..=length).map(Some).collect();
        let mut previous: Vec<Option<usize>> = (0..length).map(|start| start.checked_sub(1)).collect();
        let pair = |start: usize, middle: usize, end: usize| {
            self.ranks.get(&piece[start..end]).map(|&rank| Reverse((rank, start, middle, end)))
        };

        let mut pairs: BinaryHeap<_> = (1..length).filter_map(|middle| pair(middle - 1, middle, middle + 1)).collect();
        while let Some(Reverse((_, start, middle, end))) = pairs.pop() {
            if ends[start] != Some(middle) || ends[middle] != Some(end) {
                continue;
            }
            (ends[start], ends[middle]) = (Some(end), None);
            pairs.extend(previous[start].and_then(|before| pair(before, start, end)));
            if let Some(&Some(after)) = ends.get(end) {
                previous[end] = Some(start);
                pairs.extend(pair(start, end, after));
            }
        }
        ids.extend(ends.iter().enumerate().filter_map(|(start, &end)| Some(self.ranks[&piece[start..end?]])));
    }
}

/// Reads lines of `base64 rank`, and returns the ranks with their inverse.
fn parse_ranks(text: &str) -> Result<(Ranks, Vec<Token>), String> {
    let lines = || (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let count = lines().count();
    let mut ranks = Ranks::with_capacity(count);
    let mut tokens = vec![Token::default(); count];
    for (number, line) in lines() {
        let (token, rank) =
            parse_line(line).ok_or_else(|| format!("line {number} is not a base64 token and its rank"))?;
        match tokens.get_mut(rank as usize) {
            None => return Err(format!("line {number} has rank {rank}, but there are only {count} tokens")),
            Some(slot) if !slot.is_empty() => return Err(format!("line {number} repeats rank {rank}")),
            Some(slot) => slot.clone_from(&token),
        }
        if let Some(earlier) = ranks.insert(token, rank) {
            return Err(format!("line {number} repeats the token of rank {earlier}"));
        }
    }
    match (0..=u8::MAX).find(|&byte| !ranks.contains_key([byte].as_slice())) {
        Some(byte) => Err(format!("has no token for the byte {byte:#04x}")),
        None => Ok((ranks, tokens)),
    }
}

fn parse_line(line: &str) -> Option<(Token, u32)> {
    let (token, rank) = line.trim().split_once([' ', '\t'])?;
    Some((BASE64_STANDARD.decode(token).ok()?.into(), rank.trim_start().parse().ok()?))
}
