// What both forms do between and after their two products. A warp holds 16 rows: in each group of eight columns, a
// lane has two neighbours of row `lane / 4`, then the same two of row `lane / 4 + 8`. Scaled scores are powers of two.
//
// A row's shares are bytes, of which the largest in each tile is 255. So a tile keeps its precision however small its
// part of the whole is. Its sums are exact integers, which are then weighted and added up in f32.

// The sums of either product.
using Integers = u32[TILE / 8][4];
// The left operands of the second product.
using Shares = u32[TILE / 32][4];

// What a tile's sums are weighted by.
struct Weights {
    // The score whose share is 255.
    float tops[2];
    // The sum of this lane's shares.
    u32 counts[2];
    float value_scale;
};

// Turns a tile's scores into shares, of which only the first `keys` count. `BIASED` scores were added to the bits of
// `ROUNDER`.
template <bool BIASED>
DEVICE Weights share(Shares &shares, const Integers &scores, const float (&query_scales)[2], Scales tile, u32 keys) {
    // log₂ 255 − 24. A whole number times 2⁻²⁴ has its own bits in FP16, so one conversion rounds two shares.
    constexpr float TOP_POWER = -16.005647f;
    const auto number = [](u32 score) { return BIASED ? __uint_as_float(score) : float(int(score)); };
    Weights weights{{}, {}, tile.values};
    float scales[2], shifts[2];
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        int most[2] = {int(scores[0][2 * half]), int(scores[0][2 * half + 1])};
#pragma unroll
        for (u32 group = 1; group < TILE / 8; group++) {
            const int first = scores[group][2 * half], second = scores[group][2 * half + 1];
            most[group % 2] = max(max(most[group % 2], first), second);
        }
        scales[half] = query_scales[half] * tile.keys;
        // With a margin for the rounding of the shift, since no share may pass 255.
        const float largest = number(max(most[0], most[1]));
        float top = (BIASED ? largest - (ROUNDER - 2.0f) : fmaf(fabsf(largest), 0x1p-22f, largest)) * scales[half];
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
        weights.tops[half] = top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
        shifts[half] = BIASED ? fmaf(-ROUNDER, scales[half], TOP_POWER - top) : TOP_POWER - top;
    }
#pragma unroll
    for (u32 at = 0; at < TILE / 8; at++) {
        const u32 half = at % 2, group = at - half;
        const auto power = [&](u32 index) {
            const u32 score = scores[group + index / 2][2 * half + index % 2];
            return quick_exp2(fmaf(number(score), scales[half], shifts[half]));
        };
        shares[at / 4][at % 4] = __byte_perm(pack_f16(power(0), power(1)), pack_f16(power(2), power(3)), 0x6420);
    }
    if (keys < TILE) {
#pragma unroll
        for (u32 at = 0; at < TILE / 8; at++) {
            const int real = int(keys - threadIdx.x % 4 * RUN - at / 2 * 4);
            shares[at / 4][at % 4] &= real >= 4 ? ~0u : (1u << 8 * max(real, 0)) - 1;
        }
    }
#pragma unroll
    for (u32 at = 0; at < TILE / 8; at++) {
        weights.counts[at % 2] = dot_unsigned_bytes(shares[at / 4][at % 4], 0x01010101, weights.counts[at % 2]);
    }
    return weights;
}

// The weighted sums of a lane's two rows.
struct Sums {
    // How far a tile's top may pass its row's offset, which so seldom moves.
    static constexpr float SLACK = 16.0f;
    // An integer below 2²⁴, read as an f32, is itself times 2⁻¹⁴⁹, and so needs no conversion. These undo that.
    static constexpr float RAISE_EARLY = 0x1p100f, RAISE_LATE = 0x1p49f;
    float offsets[2] = {-3e38f, -3e38f};
    // Of this lane's shares only: their total, and what they would make of values whose codes are all 1.
    float totals[2] = {0.0f, 0.0f}, units[2] = {0.0f, 0.0f};
    float sums[CHANNELS / 8][4] = {};
    // What the present tile's integers are multiplied by.
    float factors[2];

    DEVICE void begin_tile(const Weights &weights) {
        if (__any_sync(ALL_LANES, fmaxf(weights.tops[0] - offsets[0], weights.tops[1] - offsets[1]) > SLACK)) {
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                const bool moves = weights.tops[half] - offsets[half] > SLACK;
                const float factor = moves ? quick_exp2(offsets[half] - weights.tops[half]) : 1.0f;
                offsets[half] = moves ? weights.tops[half] : offsets[half];
                totals[half] *= factor;
                units[half] *= factor;
#pragma unroll
                for (u32 at = 0; at < CHANNELS / 4; at++) {
                    sums[at / 2][2 * half + at % 2] *= factor;
                }
            }
        }
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const float weight = quick_exp2(weights.tops[half] - offsets[half]), count = int(weights.counts[half]);
            const float scale = weight * weights.value_scale;
            totals[half] = fmaf(weight, count, totals[half]);
            units[half] = fmaf(scale, count, units[half]);
            factors[half] = scale * RAISE_EARLY;
        }
    }

    // Adds the tile's sums for a group of eight channels.
    DEVICE void add(u32 group, const u32 (&integers)[4]) {
#pragma unroll
        for (u32 at = 0; at < 4; at++) {
            sums[group][at] = fmaf(__uint_as_float(integers[at]), factors[at / 2], sums[group][at]);
        }
    }

    // Writes the 16 rows from `first_row` on.
    DEVICE void finish(const Arguments &arguments, u32 first_row) const {
        const Levels &levels = static_cast<const Levels *>(arguments.levels)[blockIdx.y];
        const u32 lane = threadIdx.x % WARP;
        const auto of_row = [](float own) {
            own += __shfl_xor_sync(ALL_LANES, own, 1);
            return own + __shfl_xor_sync(ALL_LANES, own, 2);
        };
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            // Scores in the millions can leave a row with no shares.
            const float inverse = quick_inverse(fmaxf(of_row(totals[half]), 1e-30f));
            const float zero = VALUE_ZERO * of_row(units[half]);
            const u32 row = first_row + lane / 4 + 8 * half, width = row < arguments.rows ? arguments.width : 0;
            const u64 start = u64(row) * arguments.output_stride + blockIdx.y * arguments.width;
            const auto value = [&](u32 group, u32 at) {
                const u32 channel = 8 * group + lane % 4 * 2 + at;
                const float level = fmaf(sums[group][2 * half + at], RAISE_LATE, -zero) * inverse;
                return fmaf(level, quick_inverse(levels.factors[VALUES][channel]), levels.means[VALUES][channel]);
            };
            if constexpr (ROUNDED) {
                store_row_of_tiles<CHANNELS / 8>(static_cast<u16 *>(arguments.output) + start, width, value);
            } else {
#pragma unroll
                for (u32 at = 0; at < CHANNELS / 4; at++) {
                    const u32 channel = at / 2 * 8 + lane % 4 * 2 + at % 2;
                    if (channel < width) {
                        static_cast<float *>(arguments.output)[start + channel] = value(at / 2, at % 2);
                    }
                }
            }
        }
    }
};

// The scales of a lane's two rows among the 16 from `first_row` on.
DEVICE void load_query_scales(const Arguments &arguments, float (&scales)[2], u32 first_row) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        const u32 row = min(first_row + threadIdx.x % WARP / 4 + 8 * half, arguments.rows - 1);
        scales[half] = arguments.query_scales[u64(blockIdx.y) * arguments.padded_rows + row];
    }
}

// Starts to copy the codes of the block's `ROWS` rows, with zeros beyond the head's tiles.
template <u32 ROWS> DEVICE void fetch_queries(const Arguments &arguments, u8 *target) {
    const u32 first_row = blockIdx.x * ROWS;
    const u8 *codes = arguments.queries + (u64(blockIdx.y) * arguments.padded_rows + first_row) * LINE_BYTES;
#pragma unroll
    for (u32 first = 0; first < ROWS * LINE_BYTES; first += 16 * THREADS) {
        const u32 at = first + 16 * threadIdx.x;
        const bool is_real = first_row + at / LINE_BYTES < arguments.padded_rows;
        start_copy(target + at, is_real ? codes + at : codes, is_real);
    }
    commit_copies();
}
