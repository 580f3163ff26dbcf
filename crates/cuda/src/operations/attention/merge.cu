// Joins the splits of a context. The blocks along x take one head of one row, and those along y some of its channels.
// Each warp merges a few splits, so that all are read at once, and the first merges what the warps found.
KERNEL(merge_splits) {
    constexpr u32 WARPS = THREADS / WARP, CHANNELS = 4 * WARP;
    __shared__ Values<4> found[WARPS][(CHANNELS + PART_TAIL) / 4];
    const u32 width = arguments.value_width, part_width = width + PART_TAIL, warp = threadIdx.x / WARP;
    const u32 own = threadIdx.x % WARP * 4, channel = blockIdx.y * CHANNELS + own;
    if (channel < width) {
        const float *parts = arguments.parts + (u64(blockIdx.x) * arguments.splits + warp) * part_width;
        const u32 count = (arguments.splits + WARPS - 1 - warp) / WARPS;
        const Merged merged = merge(parts, WARPS * part_width, count, width, channel);
        merged.store(reinterpret_cast<float *>(found[warp]), CHANNELS, own);
    }
    __syncthreads();
    if (warp == 0 && channel < width) {
        const Merged merged = merge(reinterpret_cast<float *>(found), CHANNELS + PART_TAIL, WARPS, CHANNELS, own);
        merged.mean().store(arguments.output + u64(blockIdx.x) * width + channel);
    }
}
