// Stacks of matrices, in the formats that `dipper_ops::Format` defines.

enum class Format { F32, Bf16, Mxfp4, Int8, Int4 };

// The columns that share a scale, and the rows that the integer formats interleave.
constexpr u32 GROUP = 32;
constexpr u32 PANEL = 16;

// One matrix. Its codes and its scales each start at a multiple of 256 bytes.
template <Format KIND> struct Matrix {
    static constexpr Format FORMAT = KIND;
    const u8 *codes;
    const u8 *scales;
    u32 rows, columns;

    // One value, as `Matrix::decode_row` gives it.
    DEVICE float at(u32 row, u32 column) const {
        const u64 index = u64(row) * columns + column;
        if constexpr (KIND == Format::F32) {
            return reinterpret_cast<const float *>(codes)[index];
        } else if constexpr (KIND == Format::Bf16) {
            return from_bf16(reinterpret_cast<const u16 *>(codes)[index]);
        } else if constexpr (KIND == Format::Mxfp4) {
            const u32 code = codes[index / 2] >> (4 * (column % 2));
            // The eight magnitudes, in halves.
            const float magnitude = 0.5f * float(0xc8643210u >> (4 * (code & 7)) & 15);
            return (code & 8 ? -magnitude : magnitude) * __uint_as_float(u32(scales[index / GROUP]) << 23);
        } else {
            constexpr u32 PER_WORD = KIND == Format::Int8 ? 4 : 8;
            const u64 block = u64(row / PANEL) * (columns / GROUP) + column / GROUP;
            const u64 place = (block * (GROUP / PER_WORD) + column % GROUP / PER_WORD) * PANEL + row % PANEL;
            const u32 code = reinterpret_cast<const u32 *>(codes)[place] >> (32 / PER_WORD * (column % PER_WORD));
            const float value = KIND == Format::Int8 ? float(static_cast<signed char>(code)) : float(code & 15) - 8.0f;
            return value * from_bf16(reinterpret_cast<const u16 *>(scales)[block * PANEL + row % PANEL]);
        }
    }
};

// `weights::Place` on the host.
template <Format KIND> struct Stack {
    static constexpr Format FORMAT = KIND;
    const u8 *start;
    u64 stride, scales_offset;
    u32 count, rows, columns;

    DEVICE Matrix<KIND> operator[](u32 index) const {
        const u8 *codes = start + index * stride;
        return {codes, codes + scales_offset, rows, columns};
    }
};

