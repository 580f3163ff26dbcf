//! Files that are often found where a model's file should be.

/// How many leading bytes `recognise` needs.
pub(crate) const PREFIX_LENGTH: usize = 256;

/// Says what a file that failed to parse really is, and what to do, from its first bytes.
pub fn recognise(prefix: &[u8]) -> Option<&'static str> {
    let text = prefix.strip_prefix(b"\xef\xbb\xbf").unwrap_or(prefix).trim_ascii_start();
    let opens_with = |start: &[u8]| text.get(..start.len()).is_some_and(|found| found.eq_ignore_ascii_case(start));
    if prefix.is_empty() {
        Some("is empty; download it again")
    } else if opens_with(b"version https://git-lfs") {
        Some("is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder, or use `dipper pull`")
    } else if [&b"<!doctype"[..], b"<html", b"<head", b"<?xml"].into_iter().any(opens_with) {
        Some("is an HTML page, saved in place of the file; download it again with `dipper pull`")
    } else if prefix.starts_with(b"GGUF") {
        Some("is a GGUF file; Dipper reads the publisher's safetensors release, so download that")
    } else if matches!(prefix, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..]) {
        Some("is a PyTorch pickle or a zip archive; Dipper reads only safetensors, so download that release")
    } else {
        None
    }
}
