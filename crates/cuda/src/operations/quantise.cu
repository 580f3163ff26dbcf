// A block takes one span of one row, and reads it twice.

constexpr int RUN = IS_ROTATED ? 8 : 4;

KERNEL(quantise) {
    __shared__ u32 maxima[THREADS / WARP];
    const u32 first = blockIdx.x % arguments.spans * arguments.span;
    const u32 width = min(arguments.span, arguments.columns - first);
    const u64 start = u64(blockIdx.x / arguments.spans) * arguments.columns + first;
    // A rotated span is whole warps' worth, so that lanes which trade values stay together.
    const auto for_each_run = [&](auto visit) {
        for (u32 column = RUN * threadIdx.x; column < width; column += RUN * THREADS) {
            const float *source = arguments.input + start + column;
            float run[RUN];
            if (arguments.is_aligned) {
                load_floats(run, source);
            } else {
#pragma unroll
                for (int at = 0; at < RUN; at++) {
                    run[at] = source[at];
                }
            }
            const u32 largest = prepare_run(run);
            visit(run, largest, column);
        }
    };
    u32 largest = 0;
    for_each_run([&](float(&)[RUN], u32 own, u32) { largest = max(largest, own); });
    largest = __reduce_max_sync(ALL_LANES, largest);
    if (threadIdx.x % WARP == 0) {
        maxima[threadIdx.x / WARP] = largest;
    }
    __syncthreads();
    const Rounding rounding(largest_word(maxima, THREADS / WARP));
    for_each_run([&](float(&run)[RUN], u32, u32 column) {
        const auto words = rounding.codes(run);
#pragma unroll
        for (int at = 0; at < RUN / 4; at++) {
            arguments.codes[(start + column) / 4 + at] = words.values[at];
        }
    });
    if (threadIdx.x == 0) {
        arguments.scales[blockIdx.x] = rounding.scale;
    }
}
