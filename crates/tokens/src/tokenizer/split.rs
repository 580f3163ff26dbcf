//! Cuts text into the pieces that Kimi's byte-pair encoding sees one at a time.

use std::sync::LazyLock;

use regex::Regex;

/// Moonshot's tokenizer cuts its input every so many characters.
const PART_LIMIT: usize = 400_000;

/// It cuts again after so many characters that are all whitespace or all something else.
const RUN_LIMIT: usize = 25_000;

/// The published pattern but for its `\s+(?!\S)`. [`pieces`] does that look-ahead, so no search has to backtrack.
static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let contraction = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    let alternatives = [
        r"\p{Han}+",
        &format!("{lead}{upper}*{lower}+{contraction}"),
        &format!("{lead}{upper}+{lower}*{contraction}"),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+",
    ];
    Regex::new(&format!("^(?:{})", alternatives.join("|"))).expect("the pattern is valid")
});

/// The parts of a very long text, which are encoded apart. Any usual text is one part.
pub(super) fn parts(text: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    let (mut start, mut run, mut in_space) = (0, 0, false);
    for (count, (offset, character)) in text.char_indices().enumerate() {
        let is_space = character.is_whitespace() || ('\x1c'..='\x1f').contains(&character);
        if is_space != in_space {
            (run, in_space) = (0, is_space);
        }
        if run == RUN_LIMIT || (count > 0 && count % PART_LIMIT == 0) {
            parts.push(&text[start..offset]);
            (start, run) = (offset, 0);
        }
        run += 1;
    }
    parts.push(&text[start..]);
    parts
}

pub(super) fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let mut end = PATTERN.find(text)?.end();
        // A run of spaces leaves its last one to the word that follows.
        let (last_start, last) = text[..end].char_indices().next_back()?;
        if last.is_whitespace() && !matches!(last, '\r' | '\n') && last_start > 0 && end < text.len() {
            end = last_start;
        }
        let (piece, rest) = text.split_at(end);
        text = rest;
        Some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A character that no alternative matched would end the text early.
    #[test]
    fn every_character_belongs_to_a_piece() {
        let text: String = ('\0'..=char::MAX).collect();
        assert_eq!(pieces(&text).map(str::len).sum::<usize>(), text.len());
    }

    #[test]
    fn long_runs_and_long_texts_are_cut() {
        let lengths = |text: &str| parts(text).iter().map(|part| part.chars().count()).collect::<Vec<_>>();
        assert_eq!(lengths(&"é".repeat(25_000)), [25_000]);
        assert_eq!(lengths(&format!("a {}", "é".repeat(50_001))), [25_002, 25_000, 1]);
        assert_eq!(lengths(&" \x1c".repeat(12_501)), [25_000, 2]);
        assert_eq!(lengths(&"é ".repeat(200_000)), [400_000]);
        assert_eq!(lengths(&("é ".repeat(195_000) + &"x".repeat(40_000))), [400_000, 25_000, 5_000]);
    }
}
