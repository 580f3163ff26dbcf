//! Qwen's byte-level BPE, from `vocab.json` and `merges.txt`.
//!
//! `tokenizer.json` is not read: it lacks `<d>` and six other tokens, which only `tokenizer_config.json` names.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::path::Path;

use dipper_checkpoint::{Config, read_text};
use dipper_network::{Error, Folder, Result};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{Model, NormalizedString, OffsetType, PreTokenizedString, PreTokenizer, SplitDelimiterBehavior};

pub const VOCABULARY: &str = "tokenizer/vocab.json";
pub const MERGES: &str = "tokenizer/merges.txt";
pub const SETTINGS: &str = "tokenizer/tokenizer_config.json";

/// The pieces within which pairs are merged. `Qwen2Tokenizer` fixes it.
const PIECE: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Turns text into ids.
pub struct Tokenizer {
    /// The tokens that are cut out whole before the rest is split, by spelling.
    added: BTreeMap<String, u32>,
    pieces: Split,
    pairs: BPE,
}

impl Tokenizer {
    /// Reads the files in `tokenizer/`.
    pub fn read(folder: &Folder) -> Result<Self> {
        let vocabulary = read_vocabulary(folder)?;
        let added = added_tokens(&folder.config(SETTINGS)?, &vocabulary)?;
        let path = folder.path.join(MERGES);
        let merges = read_merges(&path, &vocabulary, &added)?;
        let pairs = BPE::builder().vocab_and_merges(vocabulary, merges).build();
        Ok(Self::new(added, pairs.map_err(|cause| damaged(&path, cause))?))
    }

    /// One with a token for each byte, and these added ones.
    pub(crate) fn of_bytes(added: BTreeMap<String, u32>) -> Self {
        let bytes: BTreeSet<String> = ByteLevel::alphabet().into_iter().map(String::from).collect();
        let pairs =
            BPE::builder().vocab_and_merges(bytes.into_iter().zip(0..).collect::<Vocab>(), Merges::new()).build();
        Self::new(added, pairs.expect("there are no merges to be wrong"))
    }

    fn new(added: BTreeMap<String, u32>, pairs: BPE) -> Self {
        let pieces = Split::new(SplitPattern::Regex(PIECE.into()), SplitDelimiterBehavior::Isolated, false);
        Self { added, pieces: pieces.expect("the pattern is valid"), pairs }
    }

    /// The ids of a text, with nothing before or after. The spelling of any added token becomes that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_without(text, &[])
    }

    /// The same, but that the spellings of the `barred` tokens are ordinary text.
    pub(crate) fn encode_without(&self, text: &str, barred: &[u32]) -> Result<Vec<u32>> {
        let (mut ids, mut done) = (Vec::new(), 0);
        for (start, _) in text.char_indices() {
            let spelled =
                self.added.iter().filter(|(token, id)| text[start..].starts_with(*token) && !barred.contains(id));
            if start >= done
                && let Some((token, id)) = spelled.max_by_key(|(token, _)| token.len())
            {
                ids.extend(self.encode_ordinary(&text[done..start])?);
                ids.push(*id);
                done = start + token.len();
            }
        }
        ids.extend(self.encode_ordinary(&text[done..])?);
        Ok(ids)
    }

    /// The id of an added token.
    pub(crate) fn added_id(&self, spelling: &str) -> Option<u32> {
        self.added.get(spelling).copied()
    }

    fn encode_ordinary(&self, text: &str) -> Result<Vec<u32>> {
        let steps = || -> tokenizers::Result<Vec<u32>> {
            let mut composed = NormalizedString::from(text);
            composed.nfc();
            let mut pieces = PreTokenizedString::from(composed);
            self.pieces.pre_tokenize(&mut pieces)?;
            ByteLevel::default().add_prefix_space(false).use_regex(false).pre_tokenize(&mut pieces)?;
            pieces.tokenize(|piece| self.pairs.tokenize(piece.get()))?;
            Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
        };
        steps().map_err(|cause| Error::Input(format!("the prompt cannot be cut into tokens ({cause}); reword it")))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Tokenizer").field("added", &self.added).finish_non_exhaustive()
    }
}

fn read_vocabulary(folder: &Folder) -> Result<Vocab> {
    let file = folder.config(VOCABULARY)?;
    let tokens = file.json().as_object().into_iter().flat_map(|object| object.keys());
    let vocabulary = tokens.map(|token| Ok((token.clone(), file.get(token)?))).collect::<Result<Vocab>>()?;
    // BPE would drop such a byte from a prompt without a word.
    match ByteLevel::alphabet().into_iter().filter(|byte| !vocabulary.contains_key(&byte.to_string())).min() {
        Some(byte) => Err(damaged(&folder.path.join(VOCABULARY), format!("the byte `{byte}` has no token"))),
        None => Ok(vocabulary),
    }
}

/// The tokens that the config numbers, and then those that it only lists, numbered onward.
fn added_tokens(settings: &Config, vocabulary: &Vocab) -> Result<BTreeMap<String, u32>> {
    settings.require("add_prefix_space", false)?;
    settings.require("split_special_tokens", false)?;
    let (numbered, mut added) = (settings.section("added_tokens_decoder")?, BTreeMap::new());
    for key in numbered.json().as_object().into_iter().flat_map(|object| object.keys()) {
        let (token, id) = (numbered.section(key)?, key.parse().map_err(|_| numbered.refuse(key, "its key is no id"))?);
        ["lstrip", "rstrip", "single_word"].into_iter().try_for_each(|flag| token.require(flag, false))?;
        added.insert(token.get::<String>("content")?, id);
    }

    // Transformers 5 renamed the list. Version 4 has an object of another meaning under the new name.
    let is_renamed = settings.json()["extra_special_tokens"].is_array();
    let listed: Vec<String> =
        settings.get(if is_renamed { "extra_special_tokens" } else { "additional_special_tokens" })?;
    let mut last = vocabulary.values().chain(added.values()).copied().max().unwrap_or(0);
    for token in listed {
        added.entry(token).or_insert_with_key(|token| {
            vocabulary.get(token).copied().unwrap_or_else(|| {
                last = last.saturating_add(1);
                last
            })
        });
    }
    added.remove("");
    Ok(added)
}

/// Every line is a merge, even one that begins with `#`, but for a first line that gives a version.
fn read_merges(path: &Path, vocabulary: &Vocab, added: &BTreeMap<String, u32>) -> Result<Merges> {
    let text = read_text(path)?;
    let (mut merges, mut made) = (Merges::new(), HashSet::new());
    for (line, number) in text.lines().zip(1..) {
        if line.is_empty() || (number == 1 && line.starts_with("#version")) {
            continue;
        }
        let known = |(left, right): &(&str, &str)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right);
        let pair = line.split_once(' ').filter(known);
        let Some(((left, right), id)) = pair.zip(vocabulary.get(&line.replacen(' ', "", 1))) else {
            return Err(damaged(path, format!("line {number} is no merge of two tokens of vocab.json into a third")));
        };
        merges.push((left.into(), right.into()));
        made.insert(id);
    }
    // A file that was cut short would still give ids, but not those that the model knows.
    let is_lost = |token: &str, id| token.chars().count() > 1 && !made.contains(id) && !added.contains_key(token);
    match vocabulary.iter().filter(|(token, id)| is_lost(token, *id)).count() {
        0 => Ok(merges),
        lost => Err(damaged(path, format!("the merges for {lost} tokens of vocab.json are missing"))),
    }
}

fn damaged(path: &Path, cause: impl fmt::Display) -> Error {
    dipper_checkpoint::Error::File { path: path.to_owned(), problem: format!("{cause}; download it again") }.into()
}
