// Stacks of matrices, in the formats that `dipper_ops::Format` defines.

enum class Format { F32, Bf16, Mxfp4, Int8, Int4, Fp8Blocks };

// The columns that share a scale, and the rows that the integer formats interleave.
constexpr u32 GROUP = 32;
constexpr u32 PANEL = 16;

// The E4M3 code in the lowest byte. With its bits in their places in a float it is 2¹²⁰ times too small.
DEVICE float from_fp8(u32 code) {
    const float tiny = __uint_as_float(u32(int(code << 24) >> 4) & 0x87f00000u);
    return tiny * __uint_as_float((code & 0x7f) == 0x7f ? 0x7fc00000u : 0x7b800000u);
}

// A value as it was loaded. Decoding is a step of its own, so that many loads can be under way at once.
struct Encoded {
    u32 code, scale;
};

// One value of each group of a row.
template <Format KIND> struct Strand {
    const u8 *codes;
    const u8 *scales;
    // The bits below the value's code in what is loaded.
    u32 shift;
    // In `Fp8Blocks`, the first value's column and the width of a block.
    u32 column, block_columns;

    DEVICE Encoded fetch(u64 group) const {
        if constexpr (KIND == Format::F32) {
            return {reinterpret_cast<const u32 *>(codes)[group * GROUP], 0};
        } else if constexpr (KIND == Format::Bf16) {
            return {reinterpret_cast<const u16 *>(codes)[group * GROUP], 0};
        } else if constexpr (KIND == Format::Mxfp4) {
            return {codes[group * (GROUP / 2)], scales[group]};
        } else if constexpr (KIND == Format::Fp8Blocks) {
            const u32 block = (u32(group) * GROUP + column) / block_columns;
            return {codes[group * GROUP], reinterpret_cast<const u32 *>(scales)[block]};
        } else {
            constexpr u32 WORDS = GROUP / (KIND == Format::Int8 ? 4 : 8) * PANEL;
            return {reinterpret_cast<const u32 *>(codes)[group * WORDS],
                    reinterpret_cast<const u16 *>(scales)[group * PANEL]};
        }
    }

    DEVICE float decode(Encoded encoded) const {
        const u32 code = encoded.code >> shift;
        if constexpr (KIND == Format::F32) {
            return __uint_as_float(encoded.code);
        } else if constexpr (KIND == Format::Bf16) {
            return from_bf16(encoded.code);
        } else if constexpr (KIND == Format::Mxfp4) {
            // The code's exponent and mantissa, as the lowest exponent bits and the highest mantissa bit of a float,
            // make its value times 2⁻¹²⁶: a subnormal for 0.5, as in the code itself.
            const float tiny = __uint_as_float((code << 22 & 0x01c00000u) | (code << 28 & 0x80000000u));
            return tiny * 0x1p126f * __uint_as_float(encoded.scale << 23);
        } else if constexpr (KIND == Format::Fp8Blocks) {
            return from_fp8(code) * __uint_as_float(encoded.scale);
        } else {
            const float value = KIND == Format::Int8 ? float(static_cast<signed char>(code)) : float(code & 15) - 8.0f;
            return value * from_bf16(encoded.scale);
        }
    }
};

// One matrix. Its codes and its scales each start at a multiple of 256 bytes.
template <Format KIND> struct Matrix {
    static constexpr Format FORMAT = KIND;
    const u8 *codes;
    const u8 *scales;
    u32 rows, columns;
    u16 block_rows, block_columns;

    // In `Fp8Blocks`, the scales of a row's blocks.
    DEVICE const u8 *block_scales(u32 row) const {
        return scales + 4 * u64(row / block_rows) * ((columns - 1) / block_columns + 1);
    }

    // A row's columns `lane`, `lane + 32` and so on.
    DEVICE Strand<KIND> strand(u32 row, u32 lane) const {
        const u64 index = u64(row) * columns + lane;
        if constexpr (KIND == Format::F32 || KIND == Format::Bf16) {
            return {codes + index * (KIND == Format::F32 ? 4 : 2), nullptr, 0};
        } else if constexpr (KIND == Format::Mxfp4) {
            return {codes + index / 2, scales + index / GROUP, 4 * (lane % 2)};
        } else if constexpr (KIND == Format::Fp8Blocks) {
            return {codes + index, block_scales(row), 0, lane, block_columns};
        } else {
            constexpr u32 PER_WORD = KIND == Format::Int8 ? 4 : 8;
            const u64 block = u64(row / PANEL) * (columns / GROUP);
            const u64 word = (block * (GROUP / PER_WORD) + lane / PER_WORD) * PANEL + row % PANEL;
            return {codes + 4 * word, scales + 2 * (block * PANEL + row % PANEL), 32 / PER_WORD * (lane % PER_WORD)};
        }
    }

    // One value, as `Matrix::decode_row` gives it.
    DEVICE float at(u32 row, u32 column) const {
        const Strand<KIND> values = strand(row, column % GROUP);
        return values.decode(values.fetch(column / GROUP));
    }
};

// `weights::Place` on the host.
template <Format KIND> struct Stack {
    static constexpr Format FORMAT = KIND;
    const u8 *start;
    u64 stride, scales_offset;
    u32 count, rows, columns;
    u16 block_rows, block_columns;

    DEVICE Matrix<KIND> operator[](u32 index) const {
        const u8 *codes = start + index * stride;
        return {codes, codes + scales_offset, rows, columns, block_rows, block_columns};
    }
};

// How Hopper's tensor memory accelerator sees a matrix: see `tensor_map.rs`.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

