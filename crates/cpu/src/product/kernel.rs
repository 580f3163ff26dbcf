//! Chooses how a job is multiplied.

use dipper_ops::math::LANES;
use dipper_ops::{Arithmetic, Format, GROUP, Matrix};

use super::integer::{self, Int4, Int8, Mxfp4};
use super::{direct, packed};
use crate::simd::{Bytes, Group, Lanes, Simd};

/// Up to this many tokens, packing a panel of floats costs more than it saves.
pub const MOST_DIRECT_TOKENS: usize = 8;

/// A way to multiply a panel by a job's tokens, and the form in which it wants them.
///
/// A prepared input is a row of tiles. Each holds a few tokens, interleaved so that the kernel reads straight through it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kernel {
    Direct,
    Packed,
    Int8,
    Int4,
    Mxfp4,
}

impl Kernel {
    pub fn choose(matrix: &Matrix, arithmetic: Arithmetic, tokens: usize) -> Self {
        match (arithmetic, matrix.format()) {
            (Arithmetic::Fast, Format::Int8) => Self::Int8,
            (Arithmetic::Fast, Format::Int4) => Self::Int4,
            (Arithmetic::Fast, Format::Mxfp4) => Self::Mxfp4,
            _ if tokens > MOST_DIRECT_TOKENS && packed::suits(matrix) => Self::Packed,
            _ => Self::Direct,
        }
    }

    /// The tokens in every tile but the last.
    pub(super) fn tile<S: Simd>(self) -> usize {
        match self {
            Self::Direct => direct::TILE,
            Self::Packed => S::FLOAT_TILE,
            Self::Int8 => S::BYTE_TILE,
            Self::Int4 | Self::Mxfp4 => S::NIBBLE_TILE,
        }
    }

    /// The size of a prepared token, in words.
    pub(super) fn token_size<S: Simd>(self, columns: usize) -> usize {
        match self {
            Self::Direct | Self::Packed => columns.next_multiple_of(LANES),
            Self::Int8 => columns / GROUP * size_of::<S::ByteGroup>() / size_of::<f32>(),
            Self::Int4 | Self::Mxfp4 => columns / GROUP * size_of::<Group<Bytes>>() / size_of::<f32>(),
        }
    }

    /// The vectors of room that [`multiply`](Self::multiply) needs.
    pub(super) fn room(self, matrix: &Matrix, tokens: usize) -> usize {
        match self {
            Self::Direct => direct::room(matrix),
            Self::Packed => packed::room(matrix, tokens),
            Self::Int8 | Self::Int4 => 0,
            Self::Mxfp4 => Mxfp4::room(matrix),
        }
    }

    /// Writes `input` as the token at `place` in a tile of `count`.
    pub(super) fn prepare<S: Simd>(self, simd: S, input: &[f32], place: usize, count: usize, tile: &mut [f32]) {
        match self {
            Self::Direct => direct::prepare(input, place, count, tile),
            Self::Packed => packed::prepare(input, place, count, tile),
            Self::Int8 => integer::prepare::<S, Int8>(simd, input, place, count, tile),
            Self::Int4 => integer::prepare::<S, Int4>(simd, input, place, count, tile),
            Self::Mxfp4 => integer::prepare::<S, Mxfp4>(simd, input, place, count, tile),
        }
    }

    /// Fills `sums` `[tokens]` with one panel's products. Lanes past the matrix's last row are undefined.
    pub(super) fn multiply<S: Simd>(
        self,
        simd: S,
        matrix: &Matrix,
        panel: usize,
        input: &[f32],
        room: &mut [Lanes],
        sums: &mut [Lanes],
    ) {
        match self {
            Self::Direct => direct::multiply(simd, matrix, panel, input, room, sums),
            Self::Packed => packed::multiply(simd, matrix, panel, input, room, sums),
            Self::Int8 => integer::multiply(simd, &Int8::new(matrix, panel), input, sums),
            Self::Int4 => integer::multiply(simd, &Int4::new(matrix, panel), input, sums),
            Self::Mxfp4 => integer::multiply(simd, &Mxfp4::new(simd, matrix, panel, room), input, sums),
        }
    }
}

#[cfg(test)]
mod tests {
    use dipper_ops::cases::{ROW_COUNTS, table};

    use super::*;
    use crate::Instructions;
    use crate::instructions::with_simd;
    use crate::product::JOB_TOKENS;

    fn tiles<S: Simd>(_: S) -> [usize; 5] {
        [Kernel::Direct, Kernel::Packed, Kernel::Int8, Kernel::Int4, Kernel::Mxfp4].map(Kernel::tile::<S>)
    }

    #[test]
    fn cases_cover_both_sides_of_every_threshold_and_every_tile() {
        assert!(ROW_COUNTS.contains(&MOST_DIRECT_TOKENS) && ROW_COUNTS.contains(&(MOST_DIRECT_TOKENS + 1)));
        let tiles = Instructions::available().into_iter().flat_map(|set| with_simd!(set, simd => tiles(simd)));
        let cases = table(Arithmetic::Fast);
        for tokens in (1..=tiles.max().unwrap() + 1).chain([JOB_TOKENS, JOB_TOKENS + 1]) {
            for format in Format::ALL {
                let name = format!("linear {format:?} {tokens} x");
                assert!(cases.iter().any(|case| case.name.starts_with(&name)), "no case is named {name}");
            }
        }
    }
}
