// A block turns one row from BF16 into 8 bits, where it lies. Each thread keeps `RUNS` runs of eight values.
BOUNDED_KERNEL(narrow_rows, RUNS <= 4 ? 4 : 3) {
    u16 *row = arguments.rows + u64(blockIdx.x) * arguments.width;
    float values[RUNS][8] = {};
#pragma unroll
    for (u32 run = 0; run < RUNS; run++) {
        const u32 first = 8 * (run * THREADS + threadIdx.x);
        if (first < arguments.width) {
            load_bf16(values[run], row + first);
        }
    }
    store_quantised<SPAN>(row, arguments.width, values);
}
