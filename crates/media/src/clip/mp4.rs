//! The MP4 container (ISO/IEC 14496-12), for one H.264 track and one AAC track.
//!
//! A file is a tree of atoms, each a big-endian length, a name of four bytes and a body. The index, `moov`, comes
//! before the data, `mdat`, so that playing can start before a download ends.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};

use super::{ClipSettings, SOUND_BITS_PER_SECOND};
use crate::error::{Outcome, ensure};

/// Samples in an AAC packet. The first packet only primes the decoder.
const PACKET_SAMPLES: u32 = 1024;
/// Ticks of the video's clock in a frame.
const FRAME_TICKS: u32 = 512;
/// 1.0 with 16 bits after the point.
const ONE: u32 = 1 << 16;
const IDENTITY_MATRIX: [u32; 9] = [ONE, 0, 0, 0, ONE, 0, 0, 0, 1 << 30];
const VIDEO: usize = 0;
const SOUND: usize = 1;

/// An encoded frame, whose bytes are kept elsewhere.
pub struct Frame {
    pub bytes: u32,
    pub is_key: bool,
}

pub struct Movie {
    pub settings: ClipSettings,
    pub sequence_parameters: Vec<u8>,
    pub picture_parameters: Vec<u8>,
    pub frames: Vec<Frame>,
    pub sound_rate: u32,
    pub sound_samples: u32,
    pub sound_parameters: Vec<u8>,
    pub packets: Vec<Vec<u8>>,
}

/// A frame or a packet.
struct Sample {
    track: usize,
    index: usize,
    bytes: u32,
}

impl Movie {
    /// Writes the file. `frames` yields the frames' bytes, one after another.
    pub fn write(&self, mut frames: impl Read, target: impl Write) -> io::Result<()> {
        let samples = self.interleave();
        let data_bytes: u64 = samples.iter().map(|sample| u64::from(sample.bytes)).sum();
        let header = |data_start| {
            let kind = atom(b"ftyp", &[b"isom", &words(&[512]), b"isomiso2avc1mp41"]);
            // A length of 1 says that one of 64 bits follows the name.
            let data = [&words(&[1])[..], b"mdat", &(16 + data_bytes).to_be_bytes()].concat();
            [kind, self.index(&samples, data_start), data].concat()
        };
        let mut target = BufWriter::new(target);
        // The header's length does not depend on the offsets in it.
        target.write_all(&header(header(0).len() as u64))?;
        let mut frame = Vec::new();
        for sample in &samples {
            if sample.track == VIDEO {
                frame.resize(sample.bytes as usize, 0);
                frames.read_exact(&mut frame)?;
            }
            target.write_all(if sample.track == VIDEO { &frame } else { &self.packets[sample.index] })?;
        }
        target.flush()
    }

    /// Both tracks' samples in order of time.
    fn interleave(&self) -> Vec<Sample> {
        let frames = self.frames.iter().map(|frame| frame.bytes).enumerate();
        let packets = self.packets.iter().map(|packet| packet.len() as u32).enumerate();
        let mut samples: Vec<Sample> = frames.map(|(index, bytes)| Sample { track: VIDEO, index, bytes }).collect();
        samples.extend(packets.map(|(index, bytes)| Sample { track: SOUND, index, bytes }));
        let step = [self.sound_rate, PACKET_SAMPLES * self.settings.rate];
        samples.sort_by_key(|sample| sample.index as u64 * u64::from(step[sample.track]));
        samples
    }

    /// A track's length on the movie's clock, which ticks with the sound's samples.
    fn duration(&self, track: usize) -> u32 {
        let video = (self.frames.len() as u64 * u64::from(self.sound_rate)).div_ceil(self.settings.rate.into());
        [video as u32, self.sound_samples][track]
    }

    fn index(&self, samples: &[Sample], mut offset: u64) -> Vec<u8> {
        let (mut sizes, mut offsets) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for sample in samples {
            sizes[sample.track].push(sample.bytes);
            offsets[sample.track].extend(offset.to_be_bytes());
            offset += u64::from(sample.bytes);
        }
        let [video, sound] = [VIDEO, SOUND].map(|track| self.track(track, &sizes[track], &offsets[track]));
        let duration = self.duration(VIDEO).max(self.duration(SOUND));
        let (speed, volume, next_track) = (ONE, 1 << 24, 3);
        let clock = words(&[0, 0, 0, self.sound_rate, duration, speed, volume, 0, 0]);
        let header = atom(b"mvhd", &[&clock, &words(&IDENTITY_MATRIX), &[0; 24], &words(&[next_track])]);
        atom(b"moov", &[&header, &video, &sound, &self.metadata()])
    }

    fn track(&self, track: usize, sizes: &[u32], offsets: &[u8]) -> Vec<u8> {
        let ClipSettings { width, height, rate, .. } = self.settings;
        let (count, duration) = (sizes.len() as u32, self.duration(track));
        let (enabled, id) = (3, track as u32 + 1);
        let (clock, step, skipped, volume, size) = match track {
            VIDEO => (rate * FRAME_TICKS, FRAME_TICKS, 0, 0, [width as u32 * ONE, height as u32 * ONE]),
            _ => (self.sound_rate, PACKET_SAMPLES, PACKET_SAMPLES, 1 << 24, [0, 0]),
        };
        let (kind, kind_header, description, key_frames) = match track {
            VIDEO => (b"vide", atom(b"vmhd", &[&words(&[1, 0, 0])]), self.video_description(), self.key_frames()),
            _ => (b"soun", atom(b"smhd", &[&words(&[0, 0])]), self.sound_description(), Vec::new()),
        };
        let table = [
            atom(b"stsd", &[&words(&[0, 1]), &description]),
            atom(b"stts", &[&words(&[0, 1, count, step])]),
            key_frames,
            // Each sample is a chunk of its own.
            atom(b"stsc", &[&words(&[0, 1, 1, 1, 1])]),
            atom(b"stsz", &[&words(&[0, 0, count]), &words(sizes)]),
            atom(b"co64", &[&words(&[0, count]), offsets]),
        ];
        let in_this_file = atom(b"dinf", &[&atom(b"dref", &[&words(&[0, 1]), &atom(b"url ", &[&words(&[1])])])]);
        let no_language = 0x55C4 << 16;
        let media = [
            atom(b"mdhd", &[&words(&[0, 0, 0, clock, count * step, no_language])]),
            handler(kind, &[0; 4]),
            atom(b"minf", &[&kind_header, &in_this_file, &atom(b"stbl", &[&table.concat()])]),
        ];
        let header = words(&[enabled, 0, 0, id, 0, duration, 0, 0, 0, volume]);
        let parts = [
            atom(b"tkhd", &[&header, &words(&IDENTITY_MATRIX), &words(&size)]),
            atom(b"edts", &[&atom(b"elst", &[&words(&[0, 1, duration, skipped, ONE])])]),
            atom(b"mdia", &[&media.concat()]),
        ];
        atom(b"trak", &[&parts.concat()])
    }

    fn key_frames(&self) -> Vec<u8> {
        let numbers: Vec<u32> = self.frames.iter().zip(1..).filter(|(frame, _)| frame.is_key).map(|it| it.1).collect();
        atom(b"stss", &[&words(&[0, numbers.len() as u32]), &words(&numbers)])
    }

    fn video_description(&self) -> Vec<u8> {
        let counted = |unit: &[u8]| [&halves(&[unit.len() as u16]), unit].concat();
        let (sequence, picture) = (counted(&self.sequence_parameters), counted(&self.picture_parameters));
        let profile_and_level = &self.sequence_parameters[1..4];
        // Units are preceded by lengths of four bytes, and there is one set of parameters of each kind.
        let parameters = atom(b"avcC", &[&[1], profile_and_level, &[0xFF, 0xE1], &sequence, &[1], &picture]);
        let bt709 = atom(b"colr", &[b"nclx", &halves(&[1, 1, 1]), &[0]]);
        let size = halves(&[self.settings.width as u16, self.settings.height as u16]);
        let (resolution, name, depth) = (words(&[72 * ONE, 72 * ONE, 0]), [0; 32], halves(&[24, 0xFFFF]));
        let start = words(&[0, 1, 0, 0, 0, 0]);
        atom(b"avc1", &[&start, &size, &resolution, &halves(&[1]), &name, &depth, &parameters, &bt709])
    }

    fn sound_description(&self) -> Vec<u8> {
        let descriptor = |tag: u8, parts: &[&[u8]]| [vec![tag, parts.concat().len() as u8], parts.concat()].concat();
        let (aac, sound_stream, buffer_bytes) = (0x40, 0x15, [0, 6, 0]);
        let (bit_rates, parameters) = (words(&[SOUND_BITS_PER_SECOND; 2]), descriptor(5, &[&self.sound_parameters]));
        let decoder = descriptor(4, &[&[aac, sound_stream], &buffer_bytes, &bit_rates, &parameters]);
        let stream = atom(b"esds", &[&words(&[0]), &descriptor(3, &[&[0; 3], &decoder, &descriptor(6, &[&[2]])])]);
        // A rate too high for this field is left to the decoder's parameters.
        let (channels, bits, rate) = (2, 16, self.sound_rate.try_into().unwrap_or(0));
        atom(b"mp4a", &[&words(&[0, 1, 0, 0]), &halves(&[channels, bits, 0, 0, rate, 0]), &stream])
    }

    fn metadata(&self) -> Vec<u8> {
        let metadata = &self.settings.metadata;
        let utf8 = words(&[1, 0]);
        let items = [(b"\xA9nam", &metadata.title), (b"\xA9cmt", &metadata.comment)].into_iter();
        let items = items.filter(|(_, text)| !text.is_empty());
        let items: Vec<u8> =
            items.flat_map(|(name, text)| atom(name, &[&atom(b"data", &[&utf8, text.as_bytes()])])).collect();
        atom(b"udta", &[&atom(b"meta", &[&words(&[0]), &handler(b"mdir", b"appl"), &atom(b"ilst", &[&items])])])
    }
}

/// Checks that a file's atoms fill it exactly, and that the index and the data are among them.
pub fn check_whole(file: &mut File) -> Outcome<()> {
    let (length, mut offset, mut names) = (file.metadata()?.len(), 0, Vec::new());
    while length.saturating_sub(offset) >= 8 {
        let (mut short, mut name, mut long) = ([0; 4], [0; 4], [0; 8]);
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut short).and_then(|()| file.read_exact(&mut name))?;
        let bytes = match u32::from_be_bytes(short) {
            1 => file.read_exact(&mut long).map(|()| u64::from_be_bytes(long))?,
            bytes => bytes.into(),
        };
        offset = offset.saturating_add(if bytes < 8 { u64::MAX } else { bytes });
        names.push(name);
    }
    ensure!(
        offset == length && names.contains(b"moov") && names.contains(b"mdat"),
        "is incomplete; is the drive full?"
    );
    Ok(())
}

fn handler(kind: &[u8; 4], maker: &[u8; 4]) -> Vec<u8> {
    atom(b"hdlr", &[&[0; 8], kind, maker, &[0; 9]])
}

fn atom(name: &[u8; 4], parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&words(&[8 + body.len() as u32])[..], name, &body].concat()
}

fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}

fn halves(values: &[u16]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}
