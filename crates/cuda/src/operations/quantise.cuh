// `dipper_ops::eight_bit`, operation for operation. The lanes of a warp hold neighbouring runs of values: eight each if
// they are rotated.

// Multiplies the warp's 256 values by ConvRot's matrix: at each of four strides, a, b, c and d become
// (a + b) ± (c − d) and (c + d) ± (a − b).
DEVICE void rotate_runs(float (&run)[8]) {
    const auto traded = [](float value, u32 lanes) { return __shfl_xor_sync(ALL_LANES, value, lanes); };
#pragma unroll
    for (u32 at = 0; at < 8; at += 4) {
        const float a = run[at], b = run[at + 1], c = run[at + 2], d = run[at + 3];
        run[at] = (a + b) + (c - d), run[at + 1] = (a + b) - (c - d);
        run[at + 2] = (c + d) + (a - b), run[at + 3] = (c + d) - (a - b);
    }
#pragma unroll
    for (u32 at = 0; at < 4; at++) {
        const float sum = run[at] + run[at + 4], difference = traded(run[at] - run[at + 4], 1);
        run[at] = sum + difference, run[at + 4] = sum - difference;
    }
#pragma unroll
    for (float &value : run) {
#pragma unroll
        for (u32 lanes = 2; lanes < WARP; lanes *= 4) {
            const float other = traded(value, lanes);
            value = (value + other) + traded(value - other, 2 * lanes);
        }
        value *= 1.0f / 16.0f;
    }
}

// Rotates a run if the format asks for it, and returns the bits of its largest magnitude, among which a NaN is the
// largest. All lanes must take part.
template <int COUNT> DEVICE u32 prepare_run(float (&run)[COUNT]) {
    if constexpr (IS_ROTATED) {
        rotate_runs(run);
    }
    u32 largest = 0;
#pragma unroll
    for (const float value : run) {
        largest = max(largest, __float_as_uint(value) & 0x7fffffffu);
    }
    return largest;
}

// The largest of `count` words in shared memory, in every lane.
DEVICE u32 largest_word(const u32 *words, u32 count) {
    return __reduce_max_sync(ALL_LANES, words[min(threadIdx.x % WARP, count - 1)]);
}

// How a span is rounded.
struct Rounding {
    float scale, inverse;
    bool is_usable;

    // Given the bits of its largest magnitude.
    DEVICE Rounding(u32 largest) {
        constexpr u32 NEGLIGIBLE = 27 << 23, INFINITE = 0xff << 23;
        is_usable = largest >= NEGLIGIBLE && largest < INFINITE;
        const float usual = __uint_as_float(largest) * (IS_FP8 ? 1.0f / 448.0f : 1.0f / 127.0f);
        scale = is_usable ? usual : __uint_as_float(largest < INFINITE ? 0 : 0x7fc00000);
        inverse = 1.0f / usual;
    }

    template <int COUNT> DEVICE Piece<u32, COUNT / 4> codes(const float (&run)[COUNT]) const {
        Piece<u32, COUNT / 4> words;
#pragma unroll
        for (int at = 0; at < COUNT; at += 4) {
            const float a = run[at] * inverse, b = run[at + 1] * inverse;
            const float c = run[at + 2] * inverse, d = run[at + 3] * inverse;
            if constexpr (IS_FP8) {
                words.values[at / 4] = is_usable ? pack_fp8(a, b, c, d) : 0;
            } else {
                words.values[at / 4] = is_usable ? pack_int8(a, b, c, d) : 0;
            }
        }
        return words;
    }
};

// Writes the codes of a row that the block holds in registers, and right after them its scales: one for each `SPAN`
// columns, or one for all if that is 0. Values beyond the `width` are zeros. Nothing is written before all are read.
template <u32 SPAN, int RUNS, int COUNT> DEVICE void store_quantised(u16 *row, u32 width, float (&runs)[RUNS][COUNT]) {
    constexpr u32 WARPS = THREADS / WARP, PARTS = SPAN ? RUNS : 1, IN_SPAN = SPAN ? SPAN / (WARP * COUNT) : WARPS;
    static_assert(WARPS % IN_SPAN == 0);
    __shared__ u32 maxima[PARTS][WARPS];
    const u32 warp = threadIdx.x / WARP;
    u32 largest = 0;
#pragma unroll
    for (u32 run = 0; run < RUNS; run++) {
        largest = max(SPAN ? 0 : largest, prepare_run(runs[run]));
        if (SPAN || run == RUNS - 1) {
            largest = __reduce_max_sync(ALL_LANES, largest);
            if (threadIdx.x % WARP == 0) {
                maxima[run % PARTS][warp] = largest;
            }
        }
    }
    __syncthreads();
    u8 *const codes = reinterpret_cast<u8 *>(row);
#pragma unroll
    for (u32 part = 0; part < PARTS; part++) {
        const Rounding rounding(largest_word(maxima[part] + warp / IN_SPAN * IN_SPAN, IN_SPAN));
#pragma unroll
        for (u32 run = part; run < RUNS; run += PARTS) {
            const u32 first = COUNT * (run * THREADS + threadIdx.x);
            if (first < width) {
                *reinterpret_cast<Piece<u32, COUNT / 4> *>(codes + first) = rounding.codes(runs[run]);
            }
        }
        const u32 span = (part * WARPS + warp) / IN_SPAN;
        if (threadIdx.x % (IN_SPAN * WARP) == 0 && span * SPAN < width) {
            reinterpret_cast<float *>(codes + width)[span] = rounding.scale;
        }
    }
}

