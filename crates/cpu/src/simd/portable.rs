//! Plain arrays, for processors without any of the other instruction sets.

use dipper_ops::math::from_bf16;
use dipper_ops::{GROUP, PANEL};

use super::{Bytes, Group, Integers, Lanes, Nibbles, Simd, Words};

/// Whatever the compiler makes of loops over 16 lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable;

/// One token's scaled dot products with weights `[words, 16 rows, 4 columns]`.
fn dot(weights: &[Words; 8], token: &Group<Bytes>) -> Lanes {
    integer_dot(weights, &token.codes).map(|sum| sum as f32 * token.scale)
}

fn integer_dot(weights: &[Words], codes: &[i32]) -> Integers {
    let mut sums = [0; PANEL];
    for (weights, codes) in weights.iter().zip(codes) {
        for (sum, weights) in sums.iter_mut().zip(weights.as_chunks::<4>().0) {
            let pairs = weights.iter().zip(codes.to_ne_bytes());
            *sum += pairs.map(|(weight, code)| i32::from(*weight as i8) * i32::from(code as i8)).sum::<i32>();
        }
    }
    sums
}

impl Simd for Portable {
    type Vector = Lanes;
    type ByteGroup = Group<Bytes>;

    const FLOAT_TILE: usize = 2;
    const BYTE_TILE: usize = 1;
    const NIBBLE_TILE: usize = 2;
    const STRIP_TILE: usize = 1;

    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn splat(self, value: f32) -> Lanes {
        [value; PANEL]
    }

    fn load(self, lanes: &Lanes) -> Lanes {
        *lanes
    }

    fn lanes(self, vector: Lanes) -> Lanes {
        vector
    }

    fn add(self, left: Lanes, right: Lanes) -> Lanes {
        std::array::from_fn(|lane| left[lane] + right[lane])
    }

    fn mul(self, left: Lanes, right: Lanes) -> Lanes {
        std::array::from_fn(|lane| left[lane] * right[lane])
    }

    fn max(self, vector: Lanes, most: Lanes) -> Lanes {
        std::array::from_fn(|lane| vector[lane].max(most[lane]))
    }

    fn mul_add(self, left: Lanes, right: Lanes, sum: Lanes) -> Lanes {
        std::array::from_fn(|lane| left[lane].mul_add(right[lane], sum[lane]))
    }

    fn sum(self, mut vector: Lanes) -> f32 {
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                vector[lane] += vector[lane + half];
            }
        }
        vector[0]
    }

    fn load_bf16(self, bytes: &[u8; 2 * PANEL]) -> Lanes {
        std::array::from_fn(|lane| from_bf16(u16::from_le_bytes(bytes.as_chunks().0[lane])))
    }

    fn transpose(self, rows: &[u8], stride: usize) -> [Words; 4] {
        let mut words = [[0; _]; 4];
        for (index, words) in words.iter_mut().enumerate() {
            for (row, word) in words.chunks_exact_mut(4).enumerate() {
                word.copy_from_slice(&rows[row * stride + 4 * index..][..4]);
            }
        }
        words
    }

    fn byte_group(self, codes: &[i8; GROUP], scale: f32) -> Group<Bytes> {
        Group { scale, bias: 0, codes: bytemuck::cast(*codes) }
    }

    fn dot_bytes<const N: usize>(self, weights: &[Words; 8], tokens: &[Group<Bytes>; N]) -> [Lanes; N] {
        tokens.each_ref().map(|token| dot(weights, token))
    }

    fn dot_strip(self, weights: &[Words], tokens: &[i32], sums: &mut [Integers]) {
        sums[0] = integer_dot(weights, tokens);
    }

    fn nibble_group(self, _: Nibbles, codes: &[i8; GROUP], scale: f32) -> Group<Bytes> {
        Group { scale, bias: 0, codes: super::nibble_order(codes) }
    }

    fn dot_nibbles<const N: usize>(
        self,
        nibbles: Nibbles,
        weights: &[Words; 4],
        tokens: &[Group<Bytes>; N],
    ) -> [Lanes; N] {
        let table = nibbles.table(0);
        let unpack =
            |index: usize| weights[index / 2].map(|pair| table[usize::from(pair >> (index % 2 * 4) & 15)] as u8);
        self.dot_bytes(&std::array::from_fn(unpack), tokens)
    }
}
