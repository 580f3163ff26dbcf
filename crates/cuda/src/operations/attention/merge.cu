// Joins the splits of a context. A block takes one head of one row.
KERNEL(merge_splits) {
    const u32 width = arguments.value_width, part_width = width + PART_TAIL;
    const float *parts = arguments.parts + u64(blockIdx.x) * arguments.splits * part_width;
    for (u32 channel = 4 * threadIdx.x; channel < width; channel += 4 * THREADS) {
        const Merged merged = merge(parts, part_width, arguments.splits, width, channel);
        merged.mean().store(arguments.output + u64(blockIdx.x) * width + channel);
    }
}
