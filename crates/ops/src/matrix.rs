//! Weight matrices in host memory, and the formats that all back ends read.

use bytes::Bytes;

use crate::eight_bit::{ROTATED, from_e4m3, rotate};
use crate::math::from_bf16;
use crate::{Error, Pages, Result};

/// The columns that share a scale.
pub const GROUP: usize = 32;
/// The rows that [`Format::Int8`] and [`Format::Int4`] interleave.
pub const PANEL: usize = 16;

/// The weights that share a scale in [`Format::Fp8Blocks`].
#[derive(Clone, Copy, PartialEq, Eq, Hash, serde::Serialize)]
pub struct ScaleBlock {
    rows: u16,
    columns: u16,
}

impl ScaleBlock {
    /// That of the published models.
    pub const USUAL: Self = Self { rows: 128, columns: 128 };

    /// A block whose sides are from 1 to 65,535.
    pub fn new(rows: usize, columns: usize) -> Option<Self> {
        let side = |size: usize| u16::try_from(size).ok().filter(|size| *size > 0);
        Some(Self { rows: side(rows)?, columns: side(columns)? })
    }

    /// Its height.
    pub fn rows(self) -> usize {
        self.rows.into()
    }

    /// Its width.
    pub fn columns(self) -> usize {
        self.columns.into()
    }

    /// The shape of the scales of a matrix, whose last blocks may be ragged.
    pub fn grid(self, rows: usize, columns: usize) -> [usize; 2] {
        [rows.div_ceil(self.rows()), columns.div_ceil(self.columns())]
    }
}

impl std::fmt::Debug for ScaleBlock {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}x{}", self.rows, self.columns)
    }
}

/// How a matrix `[rows, columns]` is encoded. Everything is little-endian.
///
/// `Int8` and `Int4` interleave 16 rows word by word. A SIMD lane or a GPU thread then owns a row, reads are
/// contiguous, and no sum crosses lanes. Their last panel is padded with rows of zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub enum Format {
    /// Codes `[rows, columns]` of `f32`.
    F32,
    /// Codes `[rows, columns]` of BF16.
    Bf16,
    /// Codes `[rows, columns / 2]`, even columns in the low nibble; scales `[rows, columns / 32]`, powers of two.
    Mxfp4,
    /// Codes `[panels, groups, 8 words, 16 rows, 4 columns]` of `i8` within ±127; scales `[panels, groups, 16]` of BF16.
    Int8,
    /// Codes `[panels, groups, 4 words, 16 rows, 8 columns]` of nibbles, lowest first, standing for `nibble − 8`; scales
    /// `[panels, groups, 16]` of BF16, which may be negative.
    Int4,
    /// Codes `[rows, columns]` of `i8`, of which users' files may hold −128 too; scales `[rows]` of `f32`.
    Int8Rows,
    /// [`Int8Rows`](Self::Int8Rows) of rows that [`rotate`] has turned, as ConvRot stores them.
    Int8Rotated,
    /// Codes `[rows, columns]` of E4M3; scales `[rows]` of `f32`.
    Fp8Rows,
    /// Codes `[rows, columns]` of E4M3; scales of `f32` in the block's [`grid`](ScaleBlock::grid).
    Fp8Blocks(ScaleBlock),
}

impl Format {
    /// Every format that multiplies activations in `f32`, besides those of [`Fp8Blocks`](Self::Fp8Blocks).
    pub const ALL: [Self; 5] = [Self::F32, Self::Bf16, Self::Mxfp4, Self::Int8, Self::Int4];
    /// The formats that multiply activations of their own kind: see [`Quantise`](crate::operations::Quantise).
    pub const EIGHT_BIT: [Self; 3] = [Self::Int8Rows, Self::Int8Rotated, Self::Fp8Rows];

    /// Whether the format has a scale for each [`GROUP`] of columns.
    pub fn is_grouped(self) -> bool {
        matches!(self, Self::Mxfp4 | Self::Int8 | Self::Int4)
    }

    /// Whether it is one of [`EIGHT_BIT`](Self::EIGHT_BIT).
    pub fn is_eight_bit(self) -> bool {
        Self::EIGHT_BIT.contains(&self)
    }

    /// What a matrix's columns must be a multiple of.
    pub fn column_step(self) -> usize {
        match self {
            Self::F32 | Self::Bf16 | Self::Fp8Blocks(_) => 1,
            Self::Mxfp4 | Self::Int8 | Self::Int4 => GROUP,
            Self::Int8Rows | Self::Fp8Rows => 4,
            Self::Int8Rotated => ROTATED,
        }
    }

    /// The rows at whose multiples a matrix can be cut into whole panels that share no scale.
    pub fn row_step(self) -> usize {
        match self {
            Self::Fp8Blocks(block) => block.rows() << PANEL.ilog2().saturating_sub(block.rows().trailing_zeros()),
            _ => PANEL,
        }
    }

    /// The size of a matrix's codes.
    pub fn code_bytes(self, rows: usize, columns: usize) -> usize {
        match self {
            Self::F32 => rows * columns * 4,
            Self::Bf16 => rows * columns * 2,
            Self::Mxfp4 => rows * columns / 2,
            Self::Int8 => rows.next_multiple_of(PANEL) * columns,
            Self::Int4 => rows.next_multiple_of(PANEL) * columns / 2,
            Self::Int8Rows | Self::Int8Rotated | Self::Fp8Rows | Self::Fp8Blocks(_) => rows * columns,
        }
    }

    /// The size of a matrix's scales.
    pub fn scale_bytes(self, rows: usize, columns: usize) -> usize {
        match self {
            Self::F32 | Self::Bf16 => 0,
            Self::Mxfp4 => rows * (columns / GROUP),
            Self::Int8 | Self::Int4 => rows.next_multiple_of(PANEL) * (columns / GROUP) * 2,
            Self::Int8Rows | Self::Int8Rotated | Self::Fp8Rows => rows * 4,
            Self::Fp8Blocks(block) => block.grid(rows, columns).iter().product::<usize>() * 4,
        }
    }

    /// The size of a matrix.
    pub fn bytes(self, rows: usize, columns: usize) -> usize {
        self.code_bytes(rows, columns) + self.scale_bytes(rows, columns)
    }
}

/// A matrix `[rows, columns]` in host memory. Its bytes are shared, never copied, and may have any alignment.
#[derive(Clone, Debug)]
pub struct Matrix {
    format: Format,
    rows: usize,
    columns: usize,
    codes: Bytes,
    scales: Bytes,
}

impl Matrix {
    /// The values of MXFP4's sixteen codes.
    pub const MXFP4_VALUES: [f32; 16] =
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

    /// Wraps encoded bytes, whose sizes must suit the shape.
    pub fn new(format: Format, rows: usize, columns: usize, codes: Bytes, scales: Bytes) -> Result<Self> {
        let sizes = [codes.len(), scales.len()];
        if rows == 0
            || columns == 0
            || !columns.is_multiple_of(format.column_step())
            || sizes != [format.code_bytes(rows, columns), format.scale_bytes(rows, columns)]
        {
            return Err(Error::Arguments(format!("{sizes:?} bytes are no {format:?} matrix [{rows}, {columns}]")));
        }
        Ok(Self { format, rows, columns, codes, scales })
    }

    /// Wraps bytes that hold the codes and then the scales.
    pub fn from_joined(format: Format, rows: usize, columns: usize, mut bytes: Bytes) -> Result<Self> {
        let scales = bytes.split_off(format.code_bytes(rows, columns).min(bytes.len()));
        Self::new(format, rows, columns, bytes, scales)
    }

    /// Makes a matrix in new memory, whose codes and scales `fill` writes.
    pub fn build(format: Format, rows: usize, columns: usize, fill: impl FnOnce(&mut [u8], &mut [u8])) -> Result<Self> {
        let mut pages = Pages::dense(format.bytes(rows, columns))?;
        let (codes, scales) = pages.split_at_mut(format.code_bytes(rows, columns));
        fill(codes, scales);
        Self::from_joined(format, rows, columns, pages.freeze())
    }

    /// How the values are encoded.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The encoded values.
    pub fn codes(&self) -> &Bytes {
        &self.codes
    }

    /// The encoded scales, if the format has any.
    pub fn scales(&self) -> &Bytes {
        &self.scales
    }

    /// The scale of a row, in one of [`Format::EIGHT_BIT`].
    #[inline(always)]
    pub fn row_scale(&self, row: usize) -> f32 {
        f32::from_le_bytes(self.scales.as_chunks().0[row])
    }

    /// Decodes one row. This function defines the formats.
    #[inline(always)]
    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        assert!(row < self.rows && values.len() == self.columns);
        match self.format {
            Format::F32 => {
                for (value, bytes) in values.iter_mut().zip(&self.codes.as_chunks().0[row * self.columns..]) {
                    *value = f32::from_le_bytes(*bytes);
                }
            }
            Format::Bf16 => {
                for (value, bytes) in values.iter_mut().zip(&self.codes.as_chunks().0[row * self.columns..]) {
                    *value = from_bf16(u16::from_le_bytes(*bytes));
                }
            }
            Format::Mxfp4 => self.decode_mxfp4_row(row, values),
            Format::Int8 => self.decode_panel_row::<4>(row, values, |word, at| f32::from((word >> (8 * at)) as i8)),
            Format::Int4 => self.decode_panel_row::<8>(row, values, |word, at| (word >> (4 * at) & 15) as f32 - 8.0),
            Format::Int8Rows => self.decode_scaled_row(row, values, |code| f32::from(code as i8)),
            Format::Int8Rotated => {
                self.decode_scaled_row(row, values, |code| f32::from(code as i8));
                rotate(values);
            }
            Format::Fp8Rows => self.decode_scaled_row(row, values, from_e4m3),
            Format::Fp8Blocks(block) => self.decode_block_row(block, row, values),
        }
    }

    #[inline(always)]
    fn decode_block_row(&self, block: ScaleBlock, row: usize, values: &mut [f32]) {
        let scales = &self.scales.as_chunks().0[row / block.rows() * self.columns.div_ceil(block.columns())..];
        let codes = self.codes[row * self.columns..].chunks(block.columns());
        for ((values, codes), scale) in values.chunks_mut(block.columns()).zip(codes).zip(scales) {
            for (value, code) in values.iter_mut().zip(codes) {
                *value = from_e4m3(*code) * f32::from_le_bytes(*scale);
            }
        }
    }

    #[inline(always)]
    fn decode_scaled_row(&self, row: usize, values: &mut [f32], decode: impl Fn(u8) -> f32) {
        let scale = self.row_scale(row);
        for (value, code) in values.iter_mut().zip(&self.codes[row * self.columns..]) {
            *value = decode(*code) * scale;
        }
    }

    #[inline(always)]
    fn decode_mxfp4_row(&self, row: usize, values: &mut [f32]) {
        let first_group = row * self.columns / GROUP;
        let codes = &self.codes.as_chunks::<{ GROUP / 2 }>().0[first_group..];
        for ((values, codes), &exponent) in values.chunks_exact_mut(GROUP).zip(codes).zip(&self.scales[first_group..]) {
            // 2^(exponent − 127), except that 0 gives 0 and not a subnormal, and 255, the standard's NaN, infinity.
            let scale = f32::from_bits(u32::from(exponent) << 23);
            for (pair, code) in values.chunks_exact_mut(2).zip(codes) {
                pair[0] = Self::MXFP4_VALUES[usize::from(code & 15)] * scale;
                pair[1] = Self::MXFP4_VALUES[usize::from(code >> 4)] * scale;
            }
        }
    }

    #[inline(always)]
    fn decode_panel_row<const PER_WORD: usize>(&self, row: usize, values: &mut [f32], code: fn(u32, usize) -> f32) {
        let (words, scales) = (self.codes.as_chunks().0, self.scales.as_chunks().0);
        for (group, values) in values.chunks_exact_mut(GROUP).enumerate() {
            let block = row / PANEL * (self.columns / GROUP) + group;
            let scale = from_bf16(u16::from_le_bytes(scales[block * PANEL + row % PANEL]));
            for (index, values) in values.chunks_exact_mut(PER_WORD).enumerate() {
                let word = u32::from_le_bytes(words[(block * (GROUP / PER_WORD) + index) * PANEL + row % PANEL]);
                for (at, value) in values.iter_mut().enumerate() {
                    *value = code(word, at) * scale;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mxfp4_keeps_even_columns_in_the_low_nibble() {
        let matrix = Matrix::build(Format::Mxfp4, 1, 32, |codes, scales| (codes[0], scales[0]) = (0xf1, 126)).unwrap();
        let mut row = [9.0; 32];
        matrix.decode_row(0, &mut row);
        assert_eq!(row[..3], [0.25, -3.0, 0.0]);
    }

    #[test]
    fn fp8_blocks_may_be_ragged_both_ways() {
        let format = Format::Fp8Blocks(ScaleBlock::new(2, 3).unwrap());
        let matrix = Matrix::build(format, 3, 4, |codes, scales| {
            codes.fill(0xbc);
            scales.copy_from_slice(bytemuck::cast_slice(&[2.0f32, 4.0, 6.0, 8.0]));
        });
        let mut rows = [[0.0; 4]; 3];
        rows.iter_mut().enumerate().for_each(|(row, values)| matrix.as_ref().unwrap().decode_row(row, values));
        assert_eq!(rows, [[-3.0, -3.0, -3.0, -6.0], [-3.0, -3.0, -3.0, -6.0], [-9.0, -9.0, -9.0, -12.0]]);
        assert_eq!(
            [2, 24, 128].map(|rows| Format::Fp8Blocks(ScaleBlock::new(rows, 3).unwrap()).row_step()),
            [16, 48, 128]
        );
    }

    #[test]
    fn bytes_must_suit_the_shape() {
        assert!(Matrix::from_joined(Format::Bf16, 2, 3, Bytes::from(vec![0; 12])).is_ok());
        assert!(Matrix::from_joined(Format::Bf16, 2, 3, Bytes::from(vec![0; 10])).is_err());
        assert!(Matrix::from_joined(Format::Mxfp4, 2, 16, Bytes::from(vec![0; 16])).is_err());
    }
}
