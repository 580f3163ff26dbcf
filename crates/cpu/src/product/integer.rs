//! Products of quantised weights with activations rounded to 8 bits in groups.
//!
//! A lane owns a row, and four activations at a time are broadcast to all rows, so one kernel serves any number of tokens.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use dipper_ops::{GROUP, Matrix, PANEL};

use crate::memory::{carve, prefetch};
use crate::simd::{Bytes, Group, Lanes, Nibbles, Simd, Words, vectorised, with_tile};

/// How far ahead of the kernel weights are fetched, in bytes.
const AHEAD: usize = 2048;

/// 16 rows of weights in one of the quantised formats.
pub trait Panel<S: Simd> {
    /// The activations of one token in one group.
    type Group: Pod;
    /// The most tokens in a tile.
    const TILE: usize;

    fn group(simd: S, codes: &[i8; GROUP], scale: f32) -> Self::Group;

    /// Each token's dot products in one group, and the rows' scales, which they still lack.
    fn dot<const N: usize>(&self, simd: S, group: usize, tokens: &[Self::Group; N]) -> ([S::Vector; N], S::Vector);
}

/// A panel that is stored interleaved, with `WORDS` words for each row in a group.
pub struct Interleaved<'a, const WORDS: usize> {
    codes: &'a [[Words; WORDS]],
    scales: &'a [[u8; 2 * PANEL]],
}

pub type Int8<'a> = Interleaved<'a, 8>;
pub type Int4<'a> = Interleaved<'a, 4>;

impl<'a, const WORDS: usize> Interleaved<'a, WORDS> {
    pub fn new(matrix: &'a Matrix, panel: usize) -> Self {
        let groups = matrix.columns() / GROUP;
        let range = panel * groups..(panel + 1) * groups;
        let codes = &matrix.codes().as_chunks().0.as_chunks().0[range.clone()];
        Self { codes, scales: &matrix.scales().as_chunks().0[range] }
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, group: usize) -> (&[Words; WORDS], S::Vector) {
        let (codes, scales) = (&self.codes[group], &self.scales[group]);
        prefetch(codes, AHEAD);
        prefetch(scales, AHEAD / 4);
        (codes, simd.load_bf16(scales))
    }
}

impl<S: Simd> Panel<S> for Int8<'_> {
    type Group = S::ByteGroup;
    const TILE: usize = S::BYTE_TILE;

    #[inline(always)]
    fn group(simd: S, codes: &[i8; GROUP], scale: f32) -> Self::Group {
        simd.byte_group(codes, scale)
    }

    #[inline(always)]
    fn dot<const N: usize>(&self, simd: S, group: usize, tokens: &[Self::Group; N]) -> ([S::Vector; N], S::Vector) {
        let (codes, scales) = self.read(simd, group);
        (simd.dot_bytes(codes, tokens), scales)
    }
}

impl<S: Simd> Panel<S> for Int4<'_> {
    type Group = Group<Bytes>;
    const TILE: usize = S::NIBBLE_TILE;

    #[inline(always)]
    fn group(simd: S, codes: &[i8; GROUP], scale: f32) -> Self::Group {
        simd.nibble_group(Nibbles::Int4, codes, scale)
    }

    #[inline(always)]
    fn dot<const N: usize>(&self, simd: S, group: usize, tokens: &[Self::Group; N]) -> ([S::Vector; N], S::Vector) {
        let (codes, scales) = self.read(simd, group);
        (simd.dot_nibbles(Nibbles::Int4, codes, tokens), scales)
    }
}

/// A panel of MXFP4. Its rows are stored one after another, and are interleaved in registers.
pub struct Mxfp4<'a> {
    /// `[16, groups, 16]`
    codes: &'a [u8],
    /// `[16, groups]`
    exponents: &'a [u8],
    /// `[groups]`
    scales: &'a [Lanes],
}

impl<'a> Mxfp4<'a> {
    /// A vector of scales for each group, and a padded copy of a last panel's codes and exponents.
    pub fn room(matrix: &Matrix) -> usize {
        matrix.columns() / GROUP * 6
    }

    pub fn new<S: Simd>(simd: S, matrix: &'a Matrix, panel: usize, mut room: &'a mut [Lanes]) -> Self {
        let groups = matrix.columns() / GROUP;
        let scales = carve(&mut room, groups);
        let codes = whole_panel(matrix.codes(), panel, groups * GROUP / 2, carve(&mut room, 4 * groups));
        let exponents = whole_panel(matrix.scales(), panel, groups, room);
        vectorised!(simd, {
            let (sixteens, rest) = scales.as_chunks_mut::<16>();
            for (index, scales) in sixteens.iter_mut().enumerate() {
                let words: [[u32; PANEL]; 4] = cast(simd.transpose(&exponents[16 * index..], groups));
                for (scales, words) in scales.as_chunks_mut::<4>().0.iter_mut().zip(&words) {
                    for byte in 0..4 {
                        for row in 0..PANEL {
                            scales[byte][row] = f32::from_bits((words[row] >> (8 * byte) & 255) << 23);
                        }
                    }
                }
            }
            for (group, scales) in (16 * sixteens.len()..).zip(rest) {
                for row in 0..PANEL {
                    scales[row] = f32::from_bits(u32::from(exponents[row * groups + group]) << 23);
                }
            }
        });
        Self { codes, exponents, scales }
    }
}

/// The 16 rows of `stride` bytes in a panel. A last panel with fewer is copied to `room` and padded.
fn whole_panel<'a>(bytes: &'a [u8], panel: usize, stride: usize, room: &'a mut [Lanes]) -> &'a [u8] {
    let rows = &bytes[panel * PANEL * stride..];
    rows.get(..PANEL * stride).unwrap_or_else(|| {
        let padded = &mut cast_slice_mut(room)[..PANEL * stride];
        padded[..rows.len()].copy_from_slice(rows);
        padded[rows.len()..].fill(0);
        padded
    })
}

impl<S: Simd> Panel<S> for Mxfp4<'_> {
    type Group = Group<Bytes>;
    const TILE: usize = S::NIBBLE_TILE;

    #[inline(always)]
    fn group(simd: S, codes: &[i8; GROUP], scale: f32) -> Self::Group {
        simd.nibble_group(Nibbles::Mxfp4, codes, scale / 2.0)
    }

    #[inline(always)]
    fn dot<const N: usize>(&self, simd: S, group: usize, tokens: &[Self::Group; N]) -> ([S::Vector; N], S::Vector) {
        // This panel is read across its rows, so the next one is fetched meanwhile, in the order of its addresses.
        prefetch(&self.codes.as_chunks::<{ PANEL * GROUP / 2 }>().0[group], self.codes.len());
        prefetch(&self.exponents[group * PANEL], self.exponents.len());
        let codes = simd.transpose(&self.codes[group * GROUP / 2..], self.codes.len() / PANEL);
        (simd.dot_nibbles(Nibbles::Mxfp4, &codes, tokens), simd.load(&self.scales[group]))
    }
}

/// Rounds one token into a tile `[groups, count]`.
pub fn prepare<S: Simd, P: Panel<S>>(simd: S, input: &[f32], place: usize, count: usize, tile: &mut [f32]) {
    /// Adding this rounds a small float to an integer, which then stands in the sum's low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let tile: &mut [P::Group] = cast_slice_mut(tile);
    vectorised!(simd, {
        for (index, values) in input.as_chunks::<GROUP>().0.iter().enumerate() {
            // As bits, infinity and NaN are the largest magnitudes, so they reach the output through the scale.
            let mut largest = 0;
            for value in values {
                largest = value.abs().to_bits().max(largest);
            }
            let scale = f32::from_bits(largest) / 127.0;
            let inverse = if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
            let mut codes = [0; GROUP];
            for column in 0..GROUP {
                codes[column] = (values[column] * inverse + ROUNDER).to_bits() as i8;
            }
            tile[index * count + place] = P::group(simd, &codes, scale);
        }
    });
}

pub fn multiply<S: Simd, P: Panel<S>>(simd: S, panel: &P, input: &[f32], sums: &mut [Lanes]) {
    let input: &[P::Group] = cast_slice(input);
    let groups = input.len() / sums.len();
    for (input, sums) in input.chunks(P::TILE * groups).zip(sums.chunks_mut(P::TILE)) {
        with_tile!(N = sums.len(), P::TILE, vectorised!(simd, tile::<S, P, N>(simd, panel, input, sums)));
    }
}

#[inline(always)]
fn tile<S: Simd, P: Panel<S>, const N: usize>(simd: S, panel: &P, input: &[P::Group], sums: &mut [Lanes]) {
    let mut totals = [simd.splat(0.0); N];
    for (group, tokens) in input.as_chunks::<N>().0.iter().enumerate() {
        let (dots, scales) = panel.dot(simd, group, tokens);
        for token in 0..N {
            totals[token] = simd.mul_add(dots[token], scales, totals[token]);
        }
    }
    for token in 0..N {
        sums[token] = simd.lanes(totals[token]);
    }
}
