// A block for each choice of each row.
KERNEL(gather) {
    const u32 row = blockIdx.x % arguments.rows, choice = blockIdx.x / arguments.rows, width = arguments.width;
    const u64 position = min(arguments.positions[row * arguments.chosen + choice], arguments.last);
    for (u32 channel = threadIdx.x; channel < width; channel += THREADS) {
        arguments.output[u64(blockIdx.x) * width + channel] = arguments.source[position * width + channel];
    }
}
