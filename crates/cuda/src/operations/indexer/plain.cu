// The scores in the reference's order: a thread for each position, with the rows along y. A block passes some channels
// of its keys and of some heads through shared memory at a time.
KERNEL(index_scores_plain) {
    constexpr u32 HEADS = 32, CHANNELS = 32;
    __shared__ float keys[THREADS][CHANNELS + 1];
    __shared__ Values<HEADS> queries[CHANNELS];
    const u32 width = arguments.width, heads = arguments.heads, first = blockIdx.x * THREADS;
    const u32 seen = arguments.reach + blockIdx.y, lane = threadIdx.x % WARP;
    const u64 row = blockIdx.y;
    float score = 0.0f;
    for (u32 head = 0; head < heads && first < seen; head += HEADS) {
        float products[HEADS] = {};
        for (u32 start = 0; start < width; start += CHANNELS) {
            const u32 channel = min(start + lane, width - 1);
            __syncthreads();
#pragma unroll 8
            for (u32 key = threadIdx.x / WARP; key < THREADS; key += THREADS / WARP) {
                keys[key][lane] = arguments.keys[u64(min(first + key, seen - 1)) * width + channel];
            }
            for (u32 own = threadIdx.x / WARP; own < HEADS; own += THREADS / WARP) {
                const u64 place = row * heads + min(head + own, heads - 1);
                queries[lane].values[own] = arguments.query[place * width + channel];
            }
            __syncthreads();
            for (u32 at = 0; at < min(CHANNELS, width - start); at++) {
                const Values<HEADS> query = queries[at];
#pragma unroll
                for (u32 own = 0; own < HEADS; own++) {
                    products[own] = fmaf(query[own], keys[threadIdx.x][at], products[own]);
                }
            }
        }
#pragma unroll
        for (u32 own = 0; own < HEADS; own++) {
            if (head + own < heads) {
                score = fmaf(arguments.weights[row * heads + head + own], fmaxf(products[own], 0.0f), score);
            }
        }
    }
    if (const u32 position = first + threadIdx.x; position < arguments.positions) {
        arguments.output[row * arguments.positions + position] = position < seen ? score : 0.0f;
    }
}
