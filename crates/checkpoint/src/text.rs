//! Text files as people save them.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// Four times the largest text in real use, Kimi K3's index of 60 MB.
const SIZE_LIMIT: u64 = 256 << 20;

/// Reads a file or pipe of at most 256 MiB: UTF-8 with or without a byte order mark, or UTF-16 with one.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let too_large = || Error::file(path, format!("is larger than the {} MiB allowed for text", SIZE_LIMIT >> 20));
    let file = File::open(path).map_err(Error::io("open", path))?;
    let length = file.metadata().map_err(Error::io("read", path))?.len();
    if length > SIZE_LIMIT {
        return Err(too_large());
    }
    // A pipe reports no length, so the read is bounded as well.
    let mut bytes = Vec::with_capacity(length as usize);
    file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes).map_err(Error::io("read", path))?;
    if bytes.len() as u64 > SIZE_LIMIT {
        return Err(too_large());
    }

    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER).filter(|&c| c == '\n').count() + 1;
        return Err(Error::file(path, format!("line {line} is not valid {} text; save it as UTF-8", encoding.name())));
    }
    if text.contains('\0') {
        return Err(Error::file(
            path,
            "holds zero bytes, so it is binary, or UTF-16 without a byte order mark; save it as UTF-8",
        ));
    }
    if matches!(text, Cow::Borrowed(whole) if whole.len() == bytes.len()) {
        return Ok(String::from_utf8(bytes).expect("the decoder borrows only valid UTF-8"));
    }
    Ok(text.into_owned())
}
