// How a warp reads a matrix for a few tokens. It takes a tile of rows in steps of 2 KiB, in which each lane loads four
// times 16 bytes and adds to the sums of four rows.

template <Format KIND> struct Layout {
    static constexpr bool IS_PANELS = KIND == Format::Int8 || KIND == Format::Int4;
    static constexpr bool IS_GROUPED = IS_PANELS || KIND == Format::Mxfp4;
    static constexpr bool IS_FP8 = KIND == Format::Fp8Blocks;
    static constexpr u32 BITS = KIND == Format::F32              ? 32
                                : KIND == Format::Bf16           ? 16
                                : KIND == Format::Int8 || IS_FP8 ? 8
                                                                 : 4;
    static constexpr u32 ROWS = IS_PANELS ? PANEL : 4;
    static constexpr u32 COLUMNS = 2048 * 8 / BITS / ROWS;
    // In panels, the lanes that share a group.
    static constexpr u32 GROUP_LANES = WARP * GROUP / COLUMNS;
    // What a product of codes is worth: MXFP4 is decoded in halves, and Int4 into the top of a byte.
    static constexpr float UNIT = KIND == Format::Mxfp4 ? 0.5f : KIND == Format::Int4 ? 0.0625f : 1.0f;

    // Where four inputs are kept, so that a lane finds its own side by side and no two lanes meet in a bank.
    static DEVICE u32 place(u32 quad) {
        if constexpr (KIND == Format::Bf16) {
            return (quad & ~63u) + quad % 2 * 32 + quad % 64 / 2;
        } else if constexpr (IS_FP8) {
            return quad % 4 * WARP + quad / 4;
        } else if constexpr (KIND == Format::Int8) {
            return (quad & ~7u) + quad % 2 * 4 + quad % 8 / 2;
        } else {
            return quad;
        }
    }
};

// A lane's share of a step.
struct Piece {
    uint4 codes[4];
    u32 scales[4];
};

// Rows of a matrix, from the `index`th multiple of `Layout::ROWS` on.
template <Format KIND> struct Tile {
    Matrix<KIND> matrix;
    u32 index;
};

// A lane's place in a tile.
template <Format KIND> struct Cursor {
    using Shape = Layout<KIND>;
    const u8 *codes, *scales;
    // What the matrix has from here on.
    int columns_left, rows_left;
    // The bytes of FP8's scales in a step.
    u32 scale_step;

    DEVICE void start(Tile<KIND> tile, u32 step) {
        const u32 lane = threadIdx.x % WARP, columns = tile.matrix.columns;
        if constexpr (Shape::IS_PANELS) {
            const u32 group = step * (Shape::COLUMNS / GROUP) + lane / Shape::GROUP_LANES;
            const u64 block = u64(tile.index) * (columns / GROUP) + group;
            codes = tile.matrix.codes + block * (64 * Shape::GROUP_LANES) + lane % Shape::GROUP_LANES * 16;
            scales = tile.matrix.scales + block * (2 * PANEL) + lane % 4 * 8;
            columns_left = int(columns - group * GROUP);
        } else {
            const u32 column = step * Shape::COLUMNS + lane * (Shape::COLUMNS / WARP);
            const u64 index = u64(tile.index) * Shape::ROWS * columns + column;
            codes = tile.matrix.codes + index * Shape::BITS / 8;
            if constexpr (Shape::IS_FP8) {
                const u32 shift = __ffs(tile.matrix.block_columns) - 1;
                scales = tile.matrix.block_scales(tile.index * Shape::ROWS) + 4 * (column >> shift);
                scale_step = 4 * Shape::COLUMNS >> shift;
            } else {
                scales = tile.matrix.scales + index / GROUP;
            }
            columns_left = int(columns - column);
            rows_left = int(tile.matrix.rows - tile.index * Shape::ROWS);
        }
    }

    DEVICE void advance() {
        codes += Shape::IS_PANELS ? 2048 : 512;
        scales += Shape::IS_FP8 ? scale_step : Shape::COLUMNS / GROUP * (Shape::IS_PANELS ? 2 * PANEL : 1);
        columns_left -= Shape::COLUMNS;
    }

    DEVICE bool has(int part) const {
        return columns_left > 0 && (Shape::IS_PANELS || part < rows_left);
    }

    DEVICE const u8 *codes_of(u32 part, u32 columns) const {
        return codes + part * (Shape::IS_PANELS ? 16 * Shape::GROUP_LANES : columns / 4 * Shape::BITS / 2);
    }

    DEVICE void fetch_ahead(u32 columns) const {
#pragma unroll
        for (u32 part = 0; part < 4; ++part) {
            if (has(part)) {
                prefetch(codes_of(part, columns));
                if (KIND == Format::Mxfp4 || ((Shape::IS_PANELS || Shape::IS_FP8) && part == 0)) {
                    prefetch(scales + part * (columns / GROUP));
                }
            }
        }
    }

    // Beyond the matrix it gives zeros.
    DEVICE Piece load(u32 columns) const {
        Piece piece = {};
#pragma unroll
        for (u32 part = 0; part < 4; ++part) {
            if (has(part)) {
                piece.codes[part] = load_once(codes_of(part, columns));
                if constexpr (KIND == Format::Mxfp4) {
                    piece.scales[part] = scales[part * (columns / GROUP)];
                }
            }
        }
        if (Shape::IS_PANELS && has(0)) {
            const uint2 pairs = *reinterpret_cast<const uint2 *>(scales);
            piece.scales[0] = pairs.x, piece.scales[1] = pairs.y;
        }
        if (Shape::IS_FP8 && has(0)) {
            piece.scales[0] = *reinterpret_cast<const u32 *>(scales);
        }
        return piece;
    }
};

DEVICE u32 word_of(uint4 words, u32 index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

DEVICE float half_of(u32 pair, u32 index) {
    return __uint_as_float(index == 0 ? pair << 16 : pair & 0xffff0000u);
}

// The E4M3 codes in the low half of `pair`.
DEVICE float2 from_fp8_pair(u32 pair) {
#if __CUDA_ARCH__ >= 890
    return unpack_fp8(pair);
#else
    return {from_fp8(pair), from_fp8(pair >> 8)};
#endif
}

// Adds a piece's products with one token's staged inputs, which start at this step's first column.
template <Format KIND>
DEVICE void multiply(const Piece &piece, const uint4 *inputs, const float *scales, float (&sums)[4]) {
    const u32 lane = threadIdx.x % WARP;
    if constexpr (Layout<KIND>::IS_FP8) {
        float unscaled[4] = {};
#pragma unroll
        for (u32 quad = 0; quad < 4; ++quad) {
            const float4 values = reinterpret_cast<const float4 *>(inputs)[quad * WARP + lane];
#pragma unroll
            for (u32 row = 0; row < 4; ++row) {
                const u32 codes = word_of(piece.codes[row], quad);
                const float2 low = from_fp8_pair(codes), high = from_fp8_pair(codes >> 16);
                unscaled[row] = fmaf(low.y, values.y, fmaf(low.x, values.x, unscaled[row]));
                unscaled[row] = fmaf(high.y, values.w, fmaf(high.x, values.z, unscaled[row]));
            }
        }
#pragma unroll
        for (u32 row = 0; row < 4; ++row) {
            sums[row] = fmaf(unscaled[row], __uint_as_float(piece.scales[0]), sums[row]);
        }
    } else if constexpr (!Layout<KIND>::IS_GROUPED) {
        constexpr u32 QUADS = KIND == Format::Bf16 ? 2 : 1;
#pragma unroll
        for (u32 quad = 0; quad < QUADS; ++quad) {
            const uint4 values = inputs[quad * WARP + lane];
#pragma unroll
            for (u32 index = 0; index < 16; ++index) {
                const u32 row = index % 4, column = index / 4;
                const float weight = KIND == Format::Bf16
                                         ? half_of(word_of(piece.codes[row], 2 * quad + column / 2), column % 2)
                                         : __uint_as_float(word_of(piece.codes[row], column));
                sums[row] = fmaf(weight, __uint_as_float(word_of(values, column)), sums[row]);
            }
        }
    } else {
        const u32 group = KIND == Format::Mxfp4 ? lane : lane / Layout<KIND>::GROUP_LANES;
        const uint4 first = inputs[KIND == Format::Int8 ? lane / 4 : 2 * group];
        const uint4 second = KIND == Format::Int8 ? first : inputs[2 * group + 1];
        const float scale = scales[group];
#pragma unroll
        for (u32 row = 0; row < 4; ++row) {
            int sum = 0, negated = 0;
#pragma unroll
            for (u32 word = 0; word < 4; ++word) {
                const u32 low = word_of(word < 2 ? first : second, word % 2 * 2);
                const u32 high = word_of(word < 2 ? first : second, word % 2 * 2 + 1);
                if constexpr (KIND == Format::Int8) {
                    sum = dot_bytes(word_of(piece.codes[word], row), word_of(first, word), sum);
                } else if constexpr (KIND == Format::Int4) {
                    const u32 codes = word_of(piece.codes[word], row) ^ 0x88888888u;
                    const u32 even = codes << 4 & 0xf0f0f0f0u, odd = codes & 0xf0f0f0f0u;
                    sum = dot_bytes(__byte_perm(even, odd, 0x5140), low, sum);
                    sum = dot_bytes(__byte_perm(even, odd, 0x7362), high, sum);
                } else {
                    // A code with its sign set selects zero from the table of magnitudes, so each sign has its own sum.
                    const auto magnitudes = [](u32 codes) { return select_bytes(0x03020100u, 0x0c080604u, codes); };
                    const u32 codes = word_of(piece.codes[row], word), flipped = codes ^ 0x88888888u;
                    sum = dot_bytes(magnitudes(codes >> 16), high, dot_bytes(magnitudes(codes), low, sum));
                    negated = dot_bytes(magnitudes(flipped >> 16), high, dot_bytes(magnitudes(flipped), low, negated));
                }
            }
            const float weight = KIND == Format::Mxfp4 ? __uint_as_float(piece.scales[row] << 23)
                                                       : half_of(piece.scales[row / 2], row % 2);
            sums[row] = fmaf(float(sum - negated), weight * scale, sums[row]);
        }
    }
}

// Adds the lanes' sums up into `totals` [ROWS], and clears them. The first two exchanges halve what a lane holds.
template <Format KIND> DEVICE void gather(float (&sums)[4], float *totals) {
    const u32 lane = threadIdx.x % WARP;
    const auto halve = [&](float low, float high, u32 bit) {
        return (lane & bit ? high : low) + __shfl_xor_sync(ALL_LANES, lane & bit ? low : high, bit);
    };
    const float even = halve(sums[0], sums[2], 16), odd = halve(sums[1], sums[3], 16);
    float total = halve(even, odd, 8);
    constexpr u32 APART = Layout<KIND>::ROWS / 4;
#pragma unroll
    for (u32 bit = 4; bit >= APART; bit /= 2) {
        total += __shfl_xor_sync(ALL_LANES, total, bit);
    }
    if (lane % 8 < APART) {
        totals[lane % 8 * 4 + lane / 8] = total;
    }
    sums[0] = sums[1] = sums[2] = sums[3] = 0.0f;
}
