// The scores on tensor cores, so that reading the keys is all that takes time. Every number enters a product as two in
// BF16, which keeps 16 of its bits. The blocks along x share out the positions, and those along y take a few rows.
//
// A warp reads 16 keys straight into fragments. Lane `4g + t` holds channels `4t` to `4t + 3` of each step of 16, which
// the fragments of keys and queries alike take for `2t, 2t + 1, 2t + 8, 2t + 9`.

constexpr u32 WARPS = THREADS / WARP, POSITIONS = 16, HEADS = 8, STEPS = WIDTH / 16;

// Eight heads of a row. Those beyond the last have no weight.
struct Bundle {
    // Two pairs of channels rounded, then their rests.
    uint4 query[STEPS][WARP];
    float weights[HEADS];
};

DEVICE void stage_bundle(const Arguments &arguments, u64 row, u32 first_head, Bundle &bundle) {
    const u32 lane = threadIdx.x % WARP, head = first_head + lane / 4;
    const u64 place = row * arguments.heads + min(head, arguments.heads - 1);
#pragma unroll
    for (u32 step = 0; step < STEPS; ++step) {
        const Values<4> values = Values<4>::at(arguments.query + place * WIDTH + 16 * step + lane % 4 * 4);
        uint4 words;
        split_pair(values[0], values[1], words.x, words.z);
        split_pair(values[2], values[3], words.y, words.w);
        bundle.query[step][lane] = words;
    }
    if (lane % 4 == 0) {
        bundle.weights[lane / 4] = head < arguments.heads ? arguments.weights[place] : 0.0f;
    }
}

BOUNDED_KERNEL(index_scores, 2) {
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, positions = arguments.positions;
    const u32 first_row = blockIdx.y * arguments.sharers, rows = min(arguments.sharers, arguments.rows - first_row);
    const u32 count = (arguments.heads + HEADS - 1) / HEADS;
    Bundle *bundles = shared<Bundle>(); // [rows, count]
    for (u32 index = warp; index < rows * count; index += WARPS) {
        stage_bundle(arguments, first_row + index / count, index % count * HEADS, bundles[index]);
    }
    __syncthreads();

    const u32 stride = gridDim.x * WARPS * POSITIONS;
    for (u32 first = (blockIdx.x * WARPS + warp) * POSITIONS; first < positions; first += stride) {
        Values<4> loaded[2][STEPS];
#pragma unroll
        for (u32 at = 0; at < 2 * STEPS; ++at) {
            const u64 position = min(first + at / STEPS * 8 + lane / 4, positions - 1);
            const float *key = arguments.keys + position * WIDTH + lane % 4 * 4;
            loaded[at / STEPS][at % STEPS] = Values<4>::at(key + at % STEPS * 16);
        }
        u32 rounded[STEPS][4], rest[STEPS][4];
#pragma unroll
        for (u32 at = 0; at < 4 * STEPS; ++at) {
            const u32 step = at / 4, half = at % 2, pair = at % 4 / 2;
            const Values<4> values = loaded[half][step];
            split_pair(values[2 * pair], values[2 * pair + 1], rounded[step][at % 4], rest[step][at % 4]);
        }

        for (u32 row = 0; row < rows; ++row) {
            // Of the positions `g` and `g + 8`, over this lane's heads.
            float scores[2] = {};
            for (u32 index = 0; index < count; ++index) {
                const Bundle &bundle = bundles[row * count + index];
                float products[3][4] = {};
#pragma unroll
                for (u32 step = 0; step < STEPS; ++step) {
                    const uint4 query = bundle.query[step][lane];
                    multiply_bf16(products[0], rounded[step], query.x, query.y);
                    multiply_bf16(products[1], rounded[step], query.z, query.w);
                    multiply_bf16(products[2], rest[step], query.x, query.y);
                }
                const Values<2> weights = Values<2>::at(bundle.weights + lane % 4 * 2);
#pragma unroll
                for (u32 at = 0; at < 4; ++at) {
                    const float product = products[0][at] + (products[1][at] + products[2][at]);
                    scores[at / 2] = fmaf(weights[at % 2], fmaxf(product, 0.0f), scores[at / 2]);
                }
            }
            // Even lanes finish the first position, and odd lanes the second.
            const float kept = lane % 2 ? scores[1] : scores[0], given = lane % 2 ? scores[0] : scores[1];
            float score = kept + __shfl_xor_sync(ALL_LANES, given, 1);
            score += __shfl_xor_sync(ALL_LANES, score, 2);
            const u32 position = first + lane % 2 * 8 + lane / 4;
            if (lane % 4 < 2 && position < positions) {
                const bool is_seen = position < arguments.reach + first_row + row;
                arguments.output[u64(first_row + row) * positions + position] = is_seen ? score : 0.0f;
            }
        }
    }
}
