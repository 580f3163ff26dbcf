//! Files that come within a request's text. Errors continue a sentence that starts with the field's path.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The bytes of a data URI, if `uri` is one.
pub fn decode(uri: &str) -> Option<Result<Vec<u8>, String>> {
    let (_, data) = uri.trim().split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("data"))?;
    Some(match data.split_once(',').filter(|(kind, _)| kind.to_ascii_lowercase().ends_with(";base64")) {
        Some((_, text)) => decode_base64(text),
        None => Err("must be in base64, as in data:image/png;base64,iVBOR…".into()),
    })
}

pub(crate) fn decode_base64(text: &str) -> Result<Vec<u8>, String> {
    // The `base64` command breaks its lines.
    let text: Vec<u8> = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    BASE64.decode(text).map_err(|error| format!("is not valid base64: {error}"))
}

/// The data URI of a PNG, JPEG or WebP file.
pub fn of_image(file: &[u8]) -> String {
    let kind = match file {
        [0xFF, 0xD8, ..] => "jpeg",
        [b'R', b'I', b'F', b'F', ..] => "webp",
        _ => "png",
    };
    format!("data:image/{kind};base64,{}", BASE64.encode(file))
}
