// The panels are the outputs of the three projections, one after another, and hold whole heads of `WIDTH` channels.
// `PAIRS` is a multiple of eight, so a channel's partner in the rotation lies in the same lane.
struct Heads {
    static constexpr bool PAIRS_PANELS = false;
    static constexpr u32 HEAD_TILES = WIDTH / 8, TURNED = PAIRS / 8;
    u32 own_row;
    // `[row][cosines, sines]`, and one more, since an array must not be empty.
    Values<2> angles[2][2 * TURNED + 1];

    DEVICE Heads(const Arguments &arguments, u32 row) : own_row(row) {
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const float *source = arguments.angles + u64(min(row + 8 * half, arguments.rows - 1)) * 2 * PAIRS;
#pragma unroll
            for (int tile = 0; tile < int(2 * TURNED); tile++) {
                angles[half][tile] = Values<2>::at(source + 8 * tile + threadIdx.x % 4 * 2);
            }
        }
    }

    // Which of the three an output belongs to if they are apart, and its place there.
    struct Place {
        u32 part, first;

        DEVICE Place(const Arguments &arguments, u32 output) {
            const u32 queries = arguments.heads * WIDTH, keys = arguments.key_heads * WIDTH;
            part = arguments.is_interleaved || output < queries ? 0 : output < queries + keys ? 1 : 2;
            first = part == 0 ? output : output - queries - (part - 1) * keys;
        }
    };

    static DEVICE Panel panel(const Arguments &arguments, u32 column, u32 side) {
        const Place place(arguments, (2 * column + side) * PANEL_ROWS);
        return {place.part, place.first};
    }

    DEVICE void finish(const Arguments &arguments, Sums &sums, u32 column) const {
        const u32 own_channel = threadIdx.x % 4 * 2;
#pragma unroll
        for (u32 first = 0; first < TILES; first += HEAD_TILES) {
            const Place place(arguments, 8 * (TILES * column + first));
            const u32 part = arguments.is_interleaved ? place.first / WIDTH % 3 : place.part;
            const u32 head = arguments.is_interleaved ? place.first / WIDTH / 3 : place.first / WIDTH;
            const u32 heads = part == 0 ? arguments.heads : arguments.key_heads;
            if (head >= heads) {
                continue;
            }
            const auto own = [&](auto query, auto key, auto value) {
                return part == 0 ? query : part == 1 ? key : value;
            };
            const float *bias = own(arguments.query_bias, arguments.key_bias, arguments.value_bias);
            add_bias_to_tiles<HEAD_TILES>(sums, first, bias, head * WIDTH * (arguments.is_interleaved ? 3 : 1), ~0u);

            float factors[2] = {1.0f, 1.0f};
            if (part < 2) {
                const float factor = own(arguments.query_factor, 1.0f, 1.0f);
#pragma unroll
                for (u32 half = 0; half < 2; half++) {
                    float squares = 0.0f;
#pragma unroll
                    for (u32 at = 0; at < 2 * HEAD_TILES; at++) {
                        const float value = sums[first + at / 2][2 * half + at % 2];
                        squares = fmaf(value, value, squares);
                    }
                    squares += __shfl_xor_sync(ALL_LANES, squares, 1);
                    squares += __shfl_xor_sync(ALL_LANES, squares, 2);
                    const float epsilon = own(arguments.query_epsilon, arguments.key_epsilon, 0.0f);
                    const float inverse = rsqrtf(fmaf(squares, arguments.inverse_width, epsilon));
                    factors[half] = (arguments.is_normalised ? inverse : 1.0f) * factor;
                }
                if (const float *gain = part == 0 ? arguments.query_gain : arguments.key_gain) {
#pragma unroll
                    for (u32 at = 0; at < 4 * HEAD_TILES; at++) {
                        sums[first + at / 4][at % 4] *= Values<2>::at(gain + at / 4 * 8 + own_channel)[at % 2];
                    }
                }
#pragma unroll
                for (int at = 0; at < int(4 * TURNED); at++) {
                    float &low = sums[first + at / 4][at % 4], &high = sums[first + TURNED + at / 4][at % 4];
                    const float cosine = angles[at % 4 / 2][at / 4][at % 2], real = low;
                    const float sine = angles[at % 4 / 2][TURNED + at / 4][at % 2];
                    low = fmaf(-high, sine, real * cosine);
                    high = fmaf(real, sine, high * cosine);
                }
            }
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                const u32 row = own_row + 8 * half;
                u16 *target = own(arguments.query_target, arguments.key_target, arguments.value_target);
                target += (u64(row) * heads + head) * arguments.target_stride;
                store_row_of_tiles<HEAD_TILES>(target, row < arguments.rows ? WIDTH : 0, [&](int tile, int at) {
                    return factors[half] * sums[first + tile][2 * half + at];
                });
            }
        }
    }
};

PRODUCT_KERNEL(heads_product, Heads)
