//! AVX2 with FMA. A vector is two registers.

use std::arch::x86_64::*;

use bytemuck::cast;
use dipper_ops::{GROUP, Matrix, PANEL};

use super::{Bytes, Group, Integers, Lanes, Nibbles, Simd, Words};

/// Proof that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2(());

/// Puts the bits of 16 E4M3 codes in their places in half-precision numbers.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn fp8_as_halves(codes: &[u8; PANEL]) -> __m256i {
    let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*codes)));
    let halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted);
    // Only NaN carries into the exponent's highest bit.
    let carried = _mm256_and_si256(_mm256_add_epi16(halves, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
    _mm256_or_si256(halves, carried)
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    #[inline(always)]
    fn scaled(self, sums: [__m256i; 2], scale: f32) -> [__m256; 2] {
        // SAFETY: `self` proves the features.
        self.mul(unsafe { [_mm256_cvtepi32_ps(sums[0]), _mm256_cvtepi32_ps(sums[1])] }, self.splat(scale))
    }
}

/// Repeats `$body` with the constant `$name` at each value. The compiler finds these loops too long to unroll.
macro_rules! unrolled {
    ($name:ident in [$($value:literal)*], $body:block) => {
        $({
            const $name: usize = $value;
            $body
        })*
    };
}

/// Hides how a running sum came about. The compiler would otherwise regroup a group's additions into a tree, whose
/// branches do not fit in the registers.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl Simd for Avx2 {
    type Vector = [__m256; 2];
    /// The codes in 16 bits: of each four columns the even ones, then the odd ones.
    type ByteGroup = Group<[i32; GROUP / 2]>;

    const FLOAT_TILE: usize = 6;
    const BYTE_TILE: usize = 5;
    const NIBBLE_TILE: usize = 4;
    const STRIP_TILE: usize = 6;
    /// Products of bytes would saturate.
    const CODE_WORDS: usize = 2;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { with_avx2(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: `self` proves the features.
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Self::Vector {
        // SAFETY: `self` proves the features, and each load takes half of the lanes.
        unsafe { [_mm256_loadu_ps(lanes.as_ptr()), _mm256_loadu_ps(lanes.as_ptr().add(8))] }
    }

    #[inline(always)]
    fn lanes(self, vector: Self::Vector) -> Lanes {
        cast(vector)
    }

    #[inline(always)]
    fn add(self, left: Self::Vector, right: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_add_ps(left[0], right[0]), _mm256_add_ps(left[1], right[1])] }
    }

    #[inline(always)]
    fn mul(self, left: Self::Vector, right: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_mul_ps(left[0], right[0]), _mm256_mul_ps(left[1], right[1])] }
    }

    #[inline(always)]
    fn max(self, vector: Self::Vector, most: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_max_ps(vector[0], most[0]), _mm256_max_ps(vector[1], most[1])] }
    }

    #[inline(always)]
    fn mul_add(self, left: Self::Vector, right: Self::Vector, sum: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_fmadd_ps(left[0], right[0], sum[0]), _mm256_fmadd_ps(left[1], right[1], sum[1])] }
    }

    #[inline(always)]
    fn sum(self, vector: Self::Vector) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe {
            let eight = _mm256_add_ps(vector[0], vector[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * PANEL]) -> Self::Vector {
        let mut vector = self.splat(0.0);
        for half in 0..2 {
            // SAFETY: `self` proves the features, and the load takes half of the bytes.
            vector[half] = unsafe {
                let values = _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes.as_ptr().add(16 * half).cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(values))
            };
        }
        vector
    }

    #[inline(always)]
    fn load_fp8(self, codes: &[u8; PANEL]) -> Self::Vector {
        // SAFETY: `self` proves the features.
        unsafe {
            let halves = fp8_as_halves(codes);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))]
        }
    }

    #[inline(always)]
    fn load_mxfp4(self, codes: &[u8; PANEL / 2]) -> Self::Vector {
        let (words, magnitudes) = (cast::<_, [i32; 2]>(*codes), self.load(&Matrix::MXFP4_VALUES)[0]);
        let mut vector = self.splat(0.0);
        for half in 0..2 {
            // SAFETY: `self` proves the features.
            vector[half] = unsafe {
                let codes = _mm256_srlv_epi32(_mm256_set1_epi32(words[half]), cast([0, 4, 8, 12, 16, 20, 24, 28]));
                let signs = _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes)), _mm256_set1_ps(-0.0));
                _mm256_or_ps(_mm256_permutevar8x32_ps(magnitudes, codes), signs)
            };
        }
        vector
    }

    #[inline(always)]
    fn transpose(self, rows: &[u8], stride: usize) -> [Words; 4] {
        assert!(stride <= rows.len() && 15 * stride + 16 <= rows.len());
        // SAFETY: `self` proves the features, and the last row's 16 bytes were just checked.
        unsafe {
            let mut words = [[_mm256_setzero_si256(); 2]; 4];
            for half in 0..2 {
                let mut pairs = [_mm256_setzero_si256(); 4];
                for index in 0..4 {
                    let row = rows.as_ptr().add((8 * half + index) * stride);
                    pairs[index] = _mm256_loadu2_m128i(row.add(4 * stride).cast(), row.cast());
                }
                let low = [_mm256_unpacklo_epi32(pairs[0], pairs[1]), _mm256_unpacklo_epi32(pairs[2], pairs[3])];
                let high = [_mm256_unpackhi_epi32(pairs[0], pairs[1]), _mm256_unpackhi_epi32(pairs[2], pairs[3])];
                words[0][half] = _mm256_unpacklo_epi64(low[0], low[1]);
                words[1][half] = _mm256_unpackhi_epi64(low[0], low[1]);
                words[2][half] = _mm256_unpacklo_epi64(high[0], high[1]);
                words[3][half] = _mm256_unpackhi_epi64(high[0], high[1]);
            }
            cast(words)
        }
    }

    #[inline(always)]
    fn byte_group(self, codes: &[i8; GROUP], scale: f32) -> Self::ByteGroup {
        let mut wide = [0i16; GROUP];
        for index in 0..GROUP {
            wide[index] = codes[index / 4 * 4 + index % 2 * 2 + index / 2 % 2].into();
        }
        Group { scale: scale / 256.0, bias: 0, codes: cast(wide) }
    }

    /// Products of bytes would saturate, or need a sign moved for every token. So each weight is taken as the high byte
    /// of 16 bits, which costs one instruction for all tokens and makes the sums 256 times too large.
    #[inline(always)]
    fn dot_bytes<const N: usize>(self, weights: &[Words; 8], tokens: &[Self::ByteGroup; N]) -> [Self::Vector; N] {
        // SAFETY: `self` proves the features, and each load takes half of a `Words`.
        unsafe {
            let mut sums = [[_mm256_setzero_si256(); 2]; N];
            unrolled!(PAIR in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15], {
                let mut wide = [_mm256_setzero_si256(); 2];
                for half in 0..2 {
                    let bytes = _mm256_loadu_si256(weights[PAIR / 2].as_ptr().add(32 * half).cast());
                    wide[half] = match PAIR % 2 {
                        0 => _mm256_slli_epi16::<8>(bytes),
                        _ => _mm256_and_si256(bytes, _mm256_set1_epi16(-256)),
                    };
                }
                for token in 0..N {
                    let codes = _mm256_set1_epi32(tokens[token].codes[PAIR]);
                    for half in 0..2 {
                        let products = _mm256_madd_epi16(wide[half], codes);
                        sums[token][half] = in_order(_mm256_add_epi32(sums[token][half], products));
                    }
                }
            });
            let mut dots = [self.splat(0.0); N];
            for token in 0..N {
                dots[token] = self.scaled(sums[token], tokens[token].scale);
            }
            dots
        }
    }

    #[inline(always)]
    fn dot_strip(self, weights: &[Words], tokens: &[i32], sums: &mut [Integers]) {
        const TILE: usize = Avx2::STRIP_TILE;
        // SAFETY: `self` proves the features.
        unsafe {
            let mut running = [[_mm256_setzero_si256(); 2]; TILE];
            for (weights, tokens) in weights.iter().zip(tokens.as_chunks::<TILE>().0) {
                let weights = cast::<_, [__m256i; 2]>(*weights);
                unrolled!(TOKEN in [0 1 2 3 4 5], {
                    let codes = _mm256_set1_epi32(tokens[TOKEN]);
                    for half in 0..2 {
                        let products = _mm256_madd_epi16(weights[half], codes);
                        running[TOKEN][half] = in_order(_mm256_add_epi32(running[TOKEN][half], products));
                    }
                });
            }
            sums.copy_from_slice(&cast::<_, [Integers; TILE]>(running));
        }
    }

    /// A row's sum is kept in two halves of 16 bits, each for two bytes of every word, so each gets its own bias.
    #[inline(always)]
    fn nibble_group(self, nibbles: Nibbles, codes: &[i8; GROUP], scale: f32) -> Group<Bytes> {
        let codes = super::nibble_order(codes);
        // SAFETY: `self` proves the features.
        let bias = unsafe {
            let eight = _mm256_maddubs_epi16(_mm256_set1_epi8(nibbles.offset()), cast(codes));
            let four = _mm_add_epi16(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
            let two = _mm_add_epi16(four, _mm_srli_si128::<8>(four));
            _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), _mm_add_epi16(two, _mm_srli_si128::<4>(two))))
        };
        Group { scale, bias, codes }
    }

    /// The halves may wrap on the way, but end within ±16 · 12 · 127.
    #[inline(always)]
    fn dot_nibbles<const N: usize>(
        self,
        nibbles: Nibbles,
        weights: &[Words; 4],
        tokens: &[Group<Bytes>; N],
    ) -> [Self::Vector; N] {
        // SAFETY: `self` proves the features, and each load takes half of a `Words`.
        unsafe {
            let table = _mm256_broadcastsi128_si256(cast(nibbles.table(nibbles.offset())));
            let mut sums = [[_mm256_setzero_si256(); 2]; N];
            for token in 0..N {
                sums[token] = [_mm256_set1_epi32(tokens[token].bias); 2];
            }
            unrolled!(WORD in [0 1 2 3 4 5 6 7], {
                let mut bytes = [_mm256_setzero_si256(); 2];
                for half in 0..2 {
                    let pairs = _mm256_loadu_si256(weights[WORD / 2].as_ptr().add(32 * half).cast());
                    let shifted = if WORD.is_multiple_of(2) { pairs } else { _mm256_srli_epi16::<4>(pairs) };
                    let codes = _mm256_and_si256(shifted, _mm256_set1_epi8(15));
                    bytes[half] = if nibbles == Nibbles::Int4 { codes } else { _mm256_shuffle_epi8(table, codes) };
                }
                for token in 0..N {
                    let codes = _mm256_set1_epi32(tokens[token].codes[WORD]);
                    for half in 0..2 {
                        let products = _mm256_maddubs_epi16(bytes[half], codes);
                        sums[token][half] = in_order(_mm256_add_epi16(sums[token][half], products));
                    }
                }
            });
            let (mut dots, ones) = ([self.splat(0.0); N], _mm256_set1_epi16(1));
            for token in 0..N {
                let whole = [_mm256_madd_epi16(sums[token][0], ones), _mm256_madd_epi16(sums[token][1], ones)];
                dots[token] = self.scaled(whole, tokens[token].scale);
            }
            dots
        }
    }
}
