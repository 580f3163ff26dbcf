//! What the kernels need from an instruction set.
//!
//! A value of a [`Simd`] type proves that the processor has the instructions, so its methods are safe. They become
//! single instructions only when inlined into [`vectorised!`]: everything between the two is `#[inline(always)]`, and
//! uses plain loops where a closure might be compiled apart, without the processor's features.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
use bytemuck::{Pod, Zeroable};
use dipper_ops::eight_bit::from_e4m3;
use dipper_ops::{GROUP, Matrix, PANEL};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;

/// A vector in memory. It has a lane for each row of a panel.
pub type Lanes = [f32; PANEL];
/// Four bytes from each row of a panel.
pub type Words = [u8; 4 * PANEL];
/// A sum for each row of a panel.
pub type Integers = [i32; PANEL];
/// A group of activations as bytes, four to a word.
pub type Bytes = [i32; GROUP / 4];

/// What [`Simd::load_fp8`] leaves out. With its bits in their places in a half-precision number, a code is so much too small.
pub const FP8_FACTOR: f32 = 256.0;

/// 32 activations of one token, rounded to 8 bits and laid out for one of the integer products.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Group<Codes> {
    /// What a sum of products must be multiplied by.
    pub scale: f32,
    /// What a sum starts from. It cancels the offset that makes weights unsigned on x86.
    pub bias: i32,
    pub codes: Codes,
}

// SAFETY: any bits are valid for every field.
unsafe impl<const WORDS: usize> Zeroable for Group<[i32; WORDS]> {}
// SAFETY: as above, and all fields are words, so there is no padding.
unsafe impl<const WORDS: usize> Pod for Group<[i32; WORDS]> {}

/// What a weight's four bits stand for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nibbles {
    /// `nibble − 8`
    Int4,
    /// Twice the MXFP4 value, which is an integer.
    Mxfp4,
}

impl Nibbles {
    /// The integers, each plus `offset`.
    #[inline(always)]
    fn table(self, offset: i8) -> [i8; 16] {
        let mut table = [0; 16];
        for nibble in 0..16 {
            let value = if self == Self::Int4 { nibble as i8 - 8 } else { (2.0 * Matrix::MXFP4_VALUES[nibble]) as i8 };
            table[nibble] = value + offset;
        }
        table
    }

    /// The offset that makes the integers unsigned.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn offset(self) -> i8 {
        if self == Self::Int4 { 8 } else { 12 }
    }
}

/// Puts each eight codes in the order in which nibbles unpack: the even columns, then the odd ones.
#[inline(always)]
fn nibble_order(codes: &[i8; GROUP]) -> Bytes {
    let mut ordered = [0; GROUP];
    for index in 0..GROUP {
        ordered[index] = codes[index / 8 * 8 + index % 4 * 2 + index / 4 % 2];
    }
    bytemuck::cast(ordered)
}

/// An instruction set, seen as vectors of 16 lanes.
pub trait Simd: Copy + Send + Sync {
    /// 16 `f32` in registers.
    type Vector: Copy;
    /// The activations that [`dot_bytes`](Self::dot_bytes) takes.
    type ByteGroup: Pod;

    /// The vectors that a float kernel can keep as sums in registers.
    const FLOAT_TILE: usize;
    /// The tokens that [`dot_bytes`](Self::dot_bytes) can take at once.
    const BYTE_TILE: usize;
    /// The tokens that [`dot_nibbles`](Self::dot_nibbles) can take at once.
    const NIBBLE_TILE: usize;
    /// The panels that [`dot_strip`](Self::dot_strip) takes.
    const STRIP: usize = 1;
    /// The tokens that it takes.
    const STRIP_TILE: usize;
    /// The words in which it takes four codes: 1 for bytes, or 2 for 16 bits.
    const CODE_WORDS: usize = 1;
    /// What it wants added to every weight: 0 or 128.
    const CODE_OFFSET: u8 = 0;

    /// Calls `work` from a function that is compiled for these instructions. See [`vectorised!`].
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, lanes: &Lanes) -> Self::Vector;
    fn lanes(self, vector: Self::Vector) -> Lanes;
    fn add(self, left: Self::Vector, right: Self::Vector) -> Self::Vector;
    fn mul(self, left: Self::Vector, right: Self::Vector) -> Self::Vector;
    /// The larger of the two, or `most` where `vector` is NaN.
    fn max(self, vector: Self::Vector, most: Self::Vector) -> Self::Vector;
    /// `left · right + sum`, rounded once.
    fn mul_add(self, left: Self::Vector, right: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// Adds the upper half of the lanes to the lower half until one is left.
    fn sum(self, vector: Self::Vector) -> f32;

    /// Widens 16 BF16 values.
    fn load_bf16(self, bytes: &[u8; 2 * PANEL]) -> Self::Vector;

    /// The values of 16 MXFP4 codes.
    #[inline(always)]
    fn load_mxfp4(self, codes: &[u8; PANEL / 2]) -> Self::Vector {
        let mut lanes = [0.0; PANEL];
        for lane in 0..PANEL {
            lanes[lane] = Matrix::MXFP4_VALUES[usize::from(codes[lane / 2] >> (lane % 2 * 4) & 15)];
        }
        self.load(&lanes)
    }

    /// The values of 16 E4M3 codes, over [`FP8_FACTOR`].
    #[inline(always)]
    fn load_fp8(self, codes: &[u8; PANEL]) -> Self::Vector {
        let mut lanes = [0.0; PANEL];
        for lane in 0..PANEL {
            lanes[lane] = from_e4m3(codes[lane]) / FP8_FACTOR;
        }
        self.load(&lanes)
    }

    /// Reads four words from each of 16 rows that are `stride` bytes apart, and interleaves the rows word by word.
    fn transpose(self, rows: &[u8], stride: usize) -> [Words; 4];

    fn byte_group(self, codes: &[i8; GROUP], scale: f32) -> Self::ByteGroup;

    /// For each token, its scale times the dot products of its codes with the 16 rows of a group of `Format::Int8`.
    fn dot_bytes<const N: usize>(self, weights: &[Words; 8], tokens: &[Self::ByteGroup; N]) -> [Self::Vector; N];

    /// Sets `sums` `[STRIP, STRIP_TILE]` to the dot products, which may wrap, of `weights` `[words, STRIP]` and
    /// `tokens` `[words, STRIP_TILE]`.
    fn dot_strip(self, weights: &[Words], tokens: &[i32], sums: &mut [Integers]);

    fn nibble_group(self, nibbles: Nibbles, codes: &[i8; GROUP], scale: f32) -> Group<Bytes>;

    /// The same as [`dot_bytes`](Self::dot_bytes) for weights in the layout of `Format::Int4`.
    fn dot_nibbles<const N: usize>(
        self,
        nibbles: Nibbles,
        weights: &[Words; 4],
        tokens: &[Group<Bytes>; N],
    ) -> [Self::Vector; N];
}

/// Compiles `$body`, and all that is inlined into it, for the instructions of `$simd`.
macro_rules! vectorised {
    ($simd:expr, $body:expr) => {
        $crate::simd::Simd::enter(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorised;

/// Evaluates `$body` with the constant `$name` equal to `$size`, which is from 1 to the constant `$most`.
macro_rules! with_tile {
    ($name:ident = $size:expr, $most:expr, $body:expr) => {
        with_tile!($name = $size, $most, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($name:ident = $size:expr, $most:expr, $body:expr, $($each:literal)*) => {
        match $size {
            $($each if const { $each <= $most } => {
                const $name: usize = $each;
                $body
            })*
            size => unreachable!("no kernel has a tile of {size}"),
        }
    };
}
pub(crate) use with_tile;
