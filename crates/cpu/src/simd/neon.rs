//! NEON with the dot product extension. A vector is four registers.

use std::arch::aarch64::*;
use std::mem::transmute;

use dipper_ops::{GROUP, PANEL};

use super::{Bytes, Group, Integers, Lanes, Nibbles, Simd, Words};

/// Proof that the processor has NEON and its dot products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    /// Each token's scaled dot products with weights `[quarters of the rows, words]`.
    #[inline(always)]
    fn dot<const N: usize>(self, weights: [[int8x16_t; 8]; 4], tokens: &[Group<Bytes>; N]) -> [[float32x4_t; 4]; N] {
        let mut dots = [self.splat(0.0); N];
        for quarter in 0..4 {
            for token in 0..N {
                let (weights, Group { codes, scale, .. }) = (&weights[quarter], &tokens[token]);
                // SAFETY: `self` proves the features, and each load takes half of the codes.
                unsafe {
                    let mut sum = vdupq_n_s32(0);
                    for half in 0..2 {
                        let codes = vld1q_s32(codes.as_ptr().add(4 * half));
                        sum = dot_word::<0>(sum, weights[4 * half], codes);
                        sum = dot_word::<1>(sum, weights[4 * half + 1], codes);
                        sum = dot_word::<2>(sum, weights[4 * half + 2], codes);
                        sum = dot_word::<3>(sum, weights[4 * half + 3], codes);
                    }
                    dots[token][quarter] = vmulq_n_f32(vcvtq_f32_s32(sum), *scale);
                }
            }
        }
        dots
    }
}

/// Adds to each lane the dot product of its four weights with one word of `codes`. The intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn dot_word<const WORD: usize>(mut sum: int32x4_t, weights: int8x16_t, codes: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction belongs to this function's features, and touches only its registers.
    unsafe {
        std::arch::asm!(
            "sdot {sum:v}.4s, {weights:v}.16b, {codes:v}.4b[{word}]",
            sum = inout(vreg) sum,
            weights = in(vreg) weights,
            codes = in(vreg) codes,
            word = const WORD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Simd for Neon {
    type Vector = [float32x4_t; 4];
    type ByteGroup = Group<Bytes>;

    const FLOAT_TILE: usize = 6;
    const BYTE_TILE: usize = 3;
    const NIBBLE_TILE: usize = 3;
    const STRIP_TILE: usize = 4;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn with_neon<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { with_neon(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: `self` proves the features.
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Self::Vector {
        // SAFETY: both are 16 `f32`.
        unsafe { transmute::<Lanes, Self::Vector>(*lanes) }
    }

    #[inline(always)]
    fn lanes(self, vector: Self::Vector) -> Lanes {
        // SAFETY: both are 16 `f32`.
        unsafe { transmute::<Self::Vector, Lanes>(vector) }
    }

    #[inline(always)]
    fn add(self, mut left: Self::Vector, right: Self::Vector) -> Self::Vector {
        for quarter in 0..4 {
            // SAFETY: `self` proves the features.
            left[quarter] = unsafe { vaddq_f32(left[quarter], right[quarter]) };
        }
        left
    }

    #[inline(always)]
    fn mul(self, mut left: Self::Vector, right: Self::Vector) -> Self::Vector {
        for quarter in 0..4 {
            // SAFETY: `self` proves the features.
            left[quarter] = unsafe { vmulq_f32(left[quarter], right[quarter]) };
        }
        left
    }

    #[inline(always)]
    fn max(self, vector: Self::Vector, mut most: Self::Vector) -> Self::Vector {
        for quarter in 0..4 {
            // SAFETY: `self` proves the features.
            most[quarter] = unsafe { vmaxnmq_f32(vector[quarter], most[quarter]) };
        }
        most
    }

    #[inline(always)]
    fn mul_add(self, left: Self::Vector, right: Self::Vector, mut sum: Self::Vector) -> Self::Vector {
        for quarter in 0..4 {
            // SAFETY: `self` proves the features.
            sum[quarter] = unsafe { vfmaq_f32(sum[quarter], left[quarter], right[quarter]) };
        }
        sum
    }

    #[inline(always)]
    fn sum(self, vector: Self::Vector) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe {
            let four = vaddq_f32(vaddq_f32(vector[0], vector[2]), vaddq_f32(vector[1], vector[3]));
            vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * PANEL]) -> Self::Vector {
        let mut vector = self.splat(0.0);
        for half in 0..2 {
            // SAFETY: `self` proves the features, and the load takes half of the bytes.
            unsafe {
                let values = vreinterpretq_u16_u8(vld1q_u8(bytes.as_ptr().add(16 * half)));
                vector[2 * half] = vreinterpretq_f32_u32(vshll_n_u16::<16>(vget_low_u16(values)));
                vector[2 * half + 1] = vreinterpretq_f32_u32(vshll_high_n_u16::<16>(values));
            }
        }
        vector
    }

    #[inline(always)]
    fn transpose(self, rows: &[u8], stride: usize) -> [Words; 4] {
        assert!(stride <= rows.len() && 15 * stride + 16 <= rows.len());
        // SAFETY: `self` proves the features, the last row's 16 bytes were just checked, and any bits are valid bytes.
        unsafe {
            let mut words = [[vdupq_n_u32(0); 4]; 4];
            for quarter in 0..4 {
                let mut four = [vdupq_n_u32(0); 4];
                for index in 0..4 {
                    four[index] = vreinterpretq_u32_u8(vld1q_u8(rows.as_ptr().add((4 * quarter + index) * stride)));
                }
                let low = [vzip1q_u32(four[0], four[2]), vzip1q_u32(four[1], four[3])];
                let high = [vzip2q_u32(four[0], four[2]), vzip2q_u32(four[1], four[3])];
                words[0][quarter] = vzip1q_u32(low[0], low[1]);
                words[1][quarter] = vzip2q_u32(low[0], low[1]);
                words[2][quarter] = vzip1q_u32(high[0], high[1]);
                words[3][quarter] = vzip2q_u32(high[0], high[1]);
            }
            transmute::<[[uint32x4_t; 4]; 4], [Words; 4]>(words)
        }
    }

    #[inline(always)]
    fn byte_group(self, codes: &[i8; GROUP], scale: f32) -> Group<Bytes> {
        Group { scale, bias: 0, codes: bytemuck::cast(*codes) }
    }

    #[inline(always)]
    fn dot_bytes<const N: usize>(self, weights: &[Words; 8], tokens: &[Group<Bytes>; N]) -> [Self::Vector; N] {
        // SAFETY: `self` proves the features, and each load takes a quarter of a `Words`.
        unsafe {
            let mut signed = [[vdupq_n_s8(0); 8]; 4];
            for quarter in 0..4 {
                for word in 0..8 {
                    signed[quarter][word] = vld1q_s8(weights[word].as_ptr().add(16 * quarter).cast());
                }
            }
            self.dot(signed, tokens)
        }
    }

    #[inline(always)]
    fn dot_strip(self, weights: &[Words], tokens: &[i32], sums: &mut [Integers]) {
        // SAFETY: `self` proves the features, the loads take four words and a quarter of a `Words`, and any bits are
        // valid integers.
        unsafe {
            let mut running = [[vdupq_n_s32(0); 4]; 4];
            for (weights, tokens) in weights.iter().zip(tokens.as_chunks::<4>().0) {
                let codes = vld1q_s32(tokens.as_ptr());
                for quarter in 0..4 {
                    let weights = vld1q_s8(weights.as_ptr().add(16 * quarter).cast());
                    running[0][quarter] = dot_word::<0>(running[0][quarter], weights, codes);
                    running[1][quarter] = dot_word::<1>(running[1][quarter], weights, codes);
                    running[2][quarter] = dot_word::<2>(running[2][quarter], weights, codes);
                    running[3][quarter] = dot_word::<3>(running[3][quarter], weights, codes);
                }
            }
            sums.copy_from_slice(&transmute::<[[int32x4_t; 4]; 4], [Integers; 4]>(running));
        }
    }

    #[inline(always)]
    fn nibble_group(self, _: Nibbles, codes: &[i8; GROUP], scale: f32) -> Group<Bytes> {
        Group { scale, bias: 0, codes: super::nibble_order(codes) }
    }

    #[inline(always)]
    fn dot_nibbles<const N: usize>(
        self,
        nibbles: Nibbles,
        weights: &[Words; 4],
        tokens: &[Group<Bytes>; N],
    ) -> [Self::Vector; N] {
        // SAFETY: `self` proves the features, and the loads take exactly the table and a quarter of a `Words`.
        unsafe {
            let table = vld1q_s8(nibbles.table(0).as_ptr());
            let mut signed = [[vdupq_n_s8(0); 8]; 4];
            for quarter in 0..4 {
                for word in 0..4 {
                    let pairs = vld1q_u8(weights[word].as_ptr().add(16 * quarter));
                    signed[quarter][2 * word] = vqtbl1q_s8(table, vandq_u8(pairs, vdupq_n_u8(15)));
                    signed[quarter][2 * word + 1] = vqtbl1q_s8(table, vshrq_n_u8::<4>(pairs));
                }
            }
            self.dot(signed, tokens)
        }
    }
}
