//! AVX-512 with VNNI. A vector is one register.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;
use dipper_ops::{GROUP, Matrix, PANEL};

use super::{Avx2, Bytes, Group, Integers, Lanes, Nibbles, Simd, Words};
use crate::memory::prefetch;

/// How many bytes ahead a tile's codes are asked for. They come from the last-level cache or from RAM.
const TOKENS_AHEAD: usize = 2048;

/// Proof that the processor has AVX-512 F, BW, DQ, VL and VNNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }

    /// Each token's scaled dot products with weights that an offset has made unsigned.
    #[inline(always)]
    fn dot<const N: usize>(self, weights: [__m512i; 8], tokens: &[Group<Bytes>; N]) -> [__m512; N] {
        let mut dots = [self.splat(0.0); N];
        // SAFETY: `self` proves the features.
        unsafe {
            let mut sums = [_mm512_setzero_si512(); N];
            for token in 0..N {
                sums[token] = _mm512_set1_epi32(tokens[token].bias);
            }
            for word in 0..8 {
                for token in 0..N {
                    let codes = _mm512_set1_epi32(tokens[token].codes[word]);
                    sums[token] = _mm512_dpbusd_epi32(sums[token], weights[word], codes);
                }
            }
            for token in 0..N {
                dots[token] = self.mul(_mm512_cvtepi32_ps(sums[token]), self.splat(tokens[token].scale));
            }
        }
        dots
    }
}

/// What cancels an `offset` on every weight.
#[inline(always)]
fn bias(codes: &[i8; GROUP], offset: i32) -> i32 {
    let mut sum = 0;
    for code in codes {
        sum += i32::from(*code);
    }
    -offset * sum
}

impl Simd for Avx512 {
    type Vector = __m512;
    type ByteGroup = Group<Bytes>;

    const FLOAT_TILE: usize = 12;
    const BYTE_TILE: usize = 8;
    const NIBBLE_TILE: usize = 8;
    const STRIP: usize = 2;
    const STRIP_TILE: usize = 12;
    const CODE_OFFSET: u8 = 128;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { with_avx512(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> __m512 {
        // SAFETY: `self` proves the features, and the load takes exactly the lanes.
        unsafe { _mm512_loadu_ps(lanes.as_ptr()) }
    }

    #[inline(always)]
    fn lanes(self, vector: __m512) -> Lanes {
        // SAFETY: both are 16 `f32`.
        unsafe { transmute::<__m512, Lanes>(vector) }
    }

    #[inline(always)]
    fn add(self, left: __m512, right: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_add_ps(left, right) }
    }

    #[inline(always)]
    fn mul(self, left: __m512, right: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_mul_ps(left, right) }
    }

    #[inline(always)]
    fn max(self, vector: __m512, most: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_max_ps(vector, most) }
    }

    #[inline(always)]
    fn mul_add(self, left: __m512, right: __m512, sum: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_fmadd_ps(left, right, sum) }
    }

    #[inline(always)]
    fn sum(self, vector: __m512) -> f32 {
        // SAFETY: `self` proves the features.
        self.0.sum(unsafe { [_mm512_castps512_ps256(vector), _mm512_extractf32x8_ps::<1>(vector)] })
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * PANEL]) -> __m512 {
        // SAFETY: `self` proves the features, and the load takes exactly the bytes.
        unsafe {
            let values = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(values))
        }
    }

    #[inline(always)]
    fn load_fp8(self, codes: &[u8; PANEL]) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtph_ps(super::avx2::fp8_as_halves(codes)) }
    }

    #[inline(always)]
    fn load_mxfp4(self, codes: &[u8; PANEL / 2]) -> __m512 {
        // SAFETY: `self` proves the features, and the load takes exactly the 8 bytes.
        unsafe {
            // Each byte gets two lanes, and the second sees it shifted. The lookup ignores all but four bits.
            let bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64(codes.as_ptr().cast()));
            let indices = _mm512_or_si512(bytes, _mm512_slli_epi64::<28>(bytes));
            _mm512_permutexvar_ps(indices, self.load(&Matrix::MXFP4_VALUES))
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &[u8], stride: usize) -> [Words; 4] {
        assert!(stride <= rows.len() && 15 * stride + 16 <= rows.len());
        // SAFETY: `self` proves the features, the last row's 16 bytes were just checked, and any bits are valid bytes.
        unsafe {
            let mut fours = [_mm512_setzero_si512(); 4];
            for index in 0..4 {
                let row = rows.as_ptr().add(index * stride);
                let low = _mm256_loadu2_m128i(row.add(4 * stride).cast(), row.cast());
                let high = _mm256_loadu2_m128i(row.add(12 * stride).cast(), row.add(8 * stride).cast());
                fours[index] = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high);
            }
            let low = [_mm512_unpacklo_epi32(fours[0], fours[1]), _mm512_unpacklo_epi32(fours[2], fours[3])];
            let high = [_mm512_unpackhi_epi32(fours[0], fours[1]), _mm512_unpackhi_epi32(fours[2], fours[3])];
            transmute::<[__m512i; 4], [Words; 4]>([
                _mm512_unpacklo_epi64(low[0], low[1]),
                _mm512_unpackhi_epi64(low[0], low[1]),
                _mm512_unpacklo_epi64(high[0], high[1]),
                _mm512_unpackhi_epi64(high[0], high[1]),
            ])
        }
    }

    #[inline(always)]
    fn byte_group(self, codes: &[i8; GROUP], scale: f32) -> Group<Bytes> {
        Group { scale, bias: bias(codes, 128), codes: cast(*codes) }
    }

    #[inline(always)]
    fn dot_bytes<const N: usize>(self, weights: &[Words; 8], tokens: &[Group<Bytes>; N]) -> [__m512; N] {
        // SAFETY: `self` proves the features, and each load takes exactly a `Words`.
        unsafe {
            let mut unsigned = [_mm512_setzero_si512(); 8];
            for word in 0..8 {
                let bytes = _mm512_loadu_si512(weights[word].as_ptr().cast());
                unsigned[word] = _mm512_xor_si512(bytes, _mm512_set1_epi8(-128));
            }
            self.dot(unsigned, tokens)
        }
    }

    #[inline(always)]
    fn dot_strip(self, weights: &[Words], tokens: &[i32], sums: &mut [Integers]) {
        const TILE: usize = Avx512::STRIP_TILE;
        // SAFETY: `self` proves the features, and each load takes exactly a `Words`.
        unsafe {
            let mut running = [[_mm512_setzero_si512(); TILE]; 2];
            for (weights, tokens) in weights.as_chunks::<2>().0.iter().zip(tokens.as_chunks::<TILE>().0) {
                prefetch(&tokens[0], TOKENS_AHEAD);
                let weights =
                    [_mm512_loadu_si512(weights[0].as_ptr().cast()), _mm512_loadu_si512(weights[1].as_ptr().cast())];
                for token in 0..TILE {
                    let codes = _mm512_set1_epi32(tokens[token]);
                    for panel in 0..2 {
                        running[panel][token] = _mm512_dpbusd_epi32(running[panel][token], weights[panel], codes);
                    }
                }
            }
            sums.copy_from_slice(&transmute::<[[__m512i; TILE]; 2], [Integers; 2 * TILE]>(running));
        }
    }

    #[inline(always)]
    fn nibble_group(self, nibbles: Nibbles, codes: &[i8; GROUP], scale: f32) -> Group<Bytes> {
        Group { scale, bias: bias(codes, nibbles.offset().into()), codes: super::nibble_order(codes) }
    }

    #[inline(always)]
    fn dot_nibbles<const N: usize>(
        self,
        nibbles: Nibbles,
        weights: &[Words; 4],
        tokens: &[Group<Bytes>; N],
    ) -> [__m512; N] {
        // SAFETY: `self` proves the features, and each load takes exactly a `Words`.
        unsafe {
            let table = _mm512_broadcast_i32x4(cast(nibbles.table(nibbles.offset())));
            let mut unsigned = [_mm512_setzero_si512(); 8];
            for word in 0..8 {
                let pairs = _mm512_loadu_si512(weights[word / 2].as_ptr().cast());
                let shifted = if word % 2 == 0 { pairs } else { _mm512_srli_epi16::<4>(pairs) };
                let codes = _mm512_and_si512(shifted, _mm512_set1_epi8(15));
                unsigned[word] = if nibbles == Nibbles::Int4 { codes } else { _mm512_shuffle_epi8(table, codes) };
            }
            self.dot(unsigned, tokens)
        }
    }
}
