// What the two forms of latent attention share. A block takes `QUERIES` pairs of a row and a head. Each warp holds 16
// of them, with one half of their value channels, as the sums of `multiply_bf16` lie: a lane has parts of two queries.

constexpr u32 QUERIES = 64, HALF_THREADS = THREADS / 2, VALUE_TILES = VALUE_WIDTH / 16, KEY_PIECES = KEY_WIDTH / 8;

// The longest come first.
DEVICE u32 first_query() {
    return (gridDim.x - 1 - blockIdx.x) * QUERIES;
}

DEVICE u32 own_query(u32 which) {
    return first_query() + threadIdx.x / WARP % 4 * 16 + which * 8 + threadIdx.x % WARP / 4;
}

// How many positions of the segment a query sees.
DEVICE u32 positions_seen(const Arguments &arguments, u32 query) {
    const u32 seen = arguments.reach + min(query, arguments.queries - 1) / arguments.heads;
    return min(max(seen, arguments.first) - arguments.first, arguments.positions);
}

// The running softmax of a lane's two queries, in powers of two.
struct Softmax {
    float offsets[2] = {LOWEST, LOWEST};
    // Of this lane's shares only.
    float totals[2] = {0.0f, 0.0f};

    // Turns the scores from position `first` on into shares, and finds what the sums so far must be multiplied by.
    template <int TILES>
    DEVICE void absorb(float (&scores)[TILES][4], float scale, const u32 (&seen)[2], u32 first,
                       u32 (&shares)[TILES / 2][4], float (&factors)[2]) {
        // Shares have the range of f32, so an offset may lag behind the largest score, and then seldom moves.
        constexpr float SLACK = 8.0f;
        float largest[4] = {LOWEST, LOWEST, LOWEST, LOWEST};
#pragma unroll
        for (u32 at = 0; at < 4 * TILES; at++) {
            scores[at / 4][at % 4] *= scale;
        }
        if (first + 8 * TILES > seen[0]) {
#pragma unroll
            for (u32 at = 0; at < 4 * TILES; at++) {
                if (first + at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2 >= seen[at % 4 / 2]) {
                    scores[at / 4][at % 4] = __uint_as_float(0xff800000u);
                }
            }
        }
#pragma unroll
        for (u32 at = 0; at < 4 * TILES; at++) {
            largest[at % 4] = fmaxf(largest[at % 4], scores[at / 4][at % 4]);
        }
#pragma unroll
        for (u32 which = 0; which < 2; which++) {
            float most = fmaxf(largest[2 * which], largest[2 * which + 1]);
            most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 1));
            most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 2));
            const bool moves = most > offsets[which] + SLACK;
            factors[which] = moves ? quick_exp2(offsets[which] - most) : 1.0f;
            offsets[which] = moves ? most : offsets[which];
            totals[which] *= factors[which];
        }
#pragma unroll
        for (u32 at = 0; at < 2 * TILES; at++) {
            const float *pair = scores[at / 2] + at % 2 * 2;
            const float low = quick_exp2(pair[0] - offsets[at % 2]), high = quick_exp2(pair[1] - offsets[at % 2]);
            totals[at % 2] += low + high;
            shares[at / 4][at % 4] = pack_bf16(low, high);
        }
    }
};

DEVICE void rescale(float (&sums)[VALUE_TILES][4], const float (&factors)[2]) {
    if (__any_sync(ALL_LANES, factors[0] != 1.0f || factors[1] != 1.0f)) {
#pragma unroll
        for (u32 at = 0; at < 4 * VALUE_TILES; at++) {
            sums[at / 4][at % 4] *= factors[at % 4 / 2];
        }
    }
}

// Joins the sums to the output of earlier segments, whose offset and total it brings up to date. For all threads.
DEVICE void write_output(const Arguments &arguments, const Softmax &softmax, const float (&sums)[VALUE_TILES][4]) {
    float2 earlier[2];
#pragma unroll
    for (u32 which = 0; which < 2; which++) {
        earlier[which] = arguments.first > 0 ? arguments.softmaxes[min(own_query(which), arguments.queries - 1)]
                                             : float2{LOWEST, 0.0f};
    }
    __syncthreads();
#pragma unroll
    for (u32 which = 0; which < 2; which++) {
        float total = softmax.totals[which] + __shfl_xor_sync(ALL_LANES, softmax.totals[which], 1);
        total += __shfl_xor_sync(ALL_LANES, total, 2);
        const float offset = fmaxf(earlier[which].x, softmax.offsets[which]);
        const float kept = earlier[which].y * quick_exp2(earlier[which].x - offset),
                    added = quick_exp2(softmax.offsets[which] - offset);
        total = fmaf(total, added, kept);
        const float old_factor = kept / total, new_factor = added / total;
        const u32 query = own_query(which);
        if (query >= arguments.queries) {
            continue;
        }
        if (threadIdx.x < HALF_THREADS && threadIdx.x % 4 == 0) {
            arguments.softmaxes[query] = {offset, total};
        }
        float2 *output = reinterpret_cast<float2 *>(arguments.output + u64(query) * VALUE_WIDTH +
                                                    threadIdx.x / HALF_THREADS * VALUE_WIDTH / 2) +
                         threadIdx.x % 4;
#pragma unroll
        for (u32 tile = 0; tile < VALUE_TILES; tile++) {
            const float2 old = arguments.first > 0 ? output[4 * tile] : float2{0.0f, 0.0f};
            output[4 * tile] = {fmaf(old.x, old_factor, sums[tile][2 * which] * new_factor),
                                fmaf(old.y, old_factor, sums[tile][2 * which + 1] * new_factor)};
        }
    }
}

