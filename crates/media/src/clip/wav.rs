//! 16-bit stereo WAV files. Their metadata is counted in bytes, so no text needs escaping.

use std::io::Write;

use super::Metadata;
use crate::Sound;
use crate::error::Outcome;

pub fn write(mut target: impl Write, sound: &Sound, metadata: &Metadata) -> Outcome<()> {
    let (integers, channels, sample_bytes, bits) = (1u16, 2u16, 4u16, 16u16);
    let format = [
        [integers, channels].map(u16::to_le_bytes).as_flattened(),
        [sound.rate, sound.rate * u32::from(sample_bytes)].map(u32::to_le_bytes).as_flattened(),
        [sample_bytes, bits].map(u16::to_le_bytes).as_flattened(),
    ]
    .concat();
    let mut info = b"INFO".to_vec();
    for (name, text) in [(b"INAM", &metadata.title), (b"ICMT", &metadata.comment)] {
        if !text.is_empty() {
            info.extend(chunk(name, &[text.as_bytes(), &[0]])?);
        }
    }
    let [left, right] = &sound.channels;
    let samples = left.iter().zip(right).flat_map(|(left, right)| [left, right]);
    // The cast saturates.
    let data: Vec<u8> = samples.flat_map(|sample| ((sample * 32768.0).round() as i16).to_le_bytes()).collect();
    let chunks = [chunk(b"fmt ", &[&format])?, chunk(b"LIST", &[&info])?, chunk(b"data", &[&data])?];
    Ok(target.write_all(&chunk(b"RIFF", &[b"WAVE", &chunks.concat()])?)?)
}

fn chunk(name: &[u8; 4], parts: &[&[u8]]) -> Outcome<Vec<u8>> {
    let body = parts.concat();
    let length = u32::try_from(body.len()).map_err(|_| "the sound is too long for a WAV file")?;
    Ok([name, &length.to_le_bytes(), &body[..], &[0][..body.len() % 2]].concat())
}
