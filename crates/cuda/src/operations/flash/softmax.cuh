// What both forms of flash attention do between and after their two products.
//
// A warp holds 16 rows as the sums of `multiply_bf16` lie: in each tile of eight columns, a lane has two neighbours of
// row `lane / 4`, then the same two of row `lane / 4 + 8`. The scores are powers of two.

// How many positions a row of the queries sees.
DEVICE u32 positions_seen(const Arguments &arguments, u32 row) {
    return min(arguments.positions, arguments.reach + row);
}

// Which of the `heads · groups` pieces of work an index means. The longest come first, and otherwise those of one head
// run together, so that the cache holds its keys.
struct Work {
    u32 head, group;

    DEVICE Work(const Arguments &arguments, u32 index) {
        const bool is_causal = arguments.reach < arguments.positions;
        head = is_causal ? index % arguments.heads : index / arguments.groups;
        group = is_causal ? arguments.groups - 1 - index / arguments.heads : index % arguments.groups;
    }
};

// Takes out the scores, from position `first_key` on, that the 16 rows from `first_row` on do not see.
template <int TILES>
DEVICE void hide_unseen(const Arguments &arguments, float (&scores)[TILES][4], u32 first_row, u32 first_key) {
    if (first_key + 8 * TILES <= positions_seen(arguments, first_row)) {
        return;
    }
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int seen = int(positions_seen(arguments, first_row + lane / 4 + 8 * half) - first_key - lane % 4 * 2);
#pragma unroll
        for (int at = 0; at < 2 * TILES; at++) {
            float &score = scores[at / 2][2 * half + at % 2];
            score = at / 2 * 8 + at % 2 < seen ? score : __uint_as_float(0xff800000u);
        }
    }
}

// The running softmax of a lane's two rows.
struct Softmax {
    // How far a score may pass its row's offset. Shares have the range of f32, so the offset need only be near the
    // largest score, and after the first tiles it seldom moves.
    static constexpr float SLACK = 8.0f;
    float offsets[2] = {-3e38f, -3e38f};
    // Of this lane's shares only.
    float totals[2] = {0.0f, 0.0f};
    // If the offsets have moved, what the sums so far must be multiplied by.
    bool has_moved = false;
    float factors[2] = {1.0f, 1.0f};

    // Turns scores into shares.
    template <int TILES> DEVICE void absorb(float (&scores)[TILES][4]) {
        float most[4] = {scores[0][0], scores[0][1], scores[0][2], scores[0][3]};
#pragma unroll
        for (int at = 4; at < 4 * TILES; at++) {
            most[at % 4] = fmaxf(most[at % 4], scores[at / 4][at % 4]);
        }
        float largest[2] = {fmaxf(most[0], most[1]), fmaxf(most[2], most[3])};
        has_moved = __any_sync(ALL_LANES, fmaxf(largest[0] - offsets[0], largest[1] - offsets[1]) > SLACK);
        if (has_moved) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                largest[half] = fmaxf(largest[half], __shfl_xor_sync(ALL_LANES, largest[half], 1));
                largest[half] = fmaxf(largest[half], __shfl_xor_sync(ALL_LANES, largest[half], 2));
                largest[half] = fmaxf(largest[half], offsets[half]);
                factors[half] = quick_exp2(offsets[half] - largest[half]);
                totals[half] *= factors[half];
                offsets[half] = largest[half];
            }
        }
#pragma unroll
        for (int at = 0; at < 4 * TILES; at++) {
            float &score = scores[at / 4][at % 4];
            score = quick_exp2(score - offsets[at % 4 / 2]);
            totals[at % 4 / 2] += score;
        }
    }

    // Brings the sums of earlier shares to the present offsets.
    template <int TILES> DEVICE void rescale(float (&sums)[TILES][4]) const {
        if (has_moved) {
#pragma unroll
            for (int at = 0; at < 4 * TILES; at++) {
                sums[at / 4][at % 4] *= factors[at % 4 / 2];
            }
        }
    }

    // Divides the sums of the 16 rows from `first_row` on by their totals, and writes them.
    template <int TILES>
    DEVICE void finish(const Arguments &arguments, const float (&sums)[TILES][4], u32 first_row, u32 head) const {
        const u32 lane = threadIdx.x % WARP;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float total = totals[half] + __shfl_xor_sync(ALL_LANES, totals[half], 1);
            total += __shfl_xor_sync(ALL_LANES, total, 2);
            const float inverse = __fdividef(1.0f, total);
            const u32 row = first_row + lane / 4 + 8 * half, width = row < arguments.rows ? arguments.width : 0;
            const u64 start = u64(row) * arguments.output_stride + head * arguments.width;
            const auto value = [&](int tile, int at) { return inverse * sums[tile][2 * half + at]; };
            if constexpr (ROUNDS) {
                store_row_of_tiles<TILES>(static_cast<u16 *>(arguments.output) + start, width, value);
            } else {
#pragma unroll
                for (int at = 0; at < 2 * TILES; at++) {
                    const u32 channel = at / 2 * 8 + lane % 4 * 2 + at % 2;
                    if (channel < width) {
                        static_cast<float *>(arguments.output)[start + channel] = value(at / 2, at % 2);
                    }
                }
            }
        }
    }
};

// Rounds shares into the left operands of the second product.
template <int TILES> DEVICE void round_shares(u32 (&fragments)[TILES / 2][4], const float (&shares)[TILES][4]) {
#pragma unroll
    for (int at = 0; at < 2 * TILES; at++) {
        fragments[at / 4][at % 4] = pack_bf16(shares[at / 2][at % 2 * 2], shares[at / 2][at % 2 * 2 + 1]);
    }
}

