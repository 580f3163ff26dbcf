KERNEL(combine) {
    using Pack = Values<PACK>;
    const u64 start = (u64(blockIdx.x) * THREADS + threadIdx.x) * PACK;
    if (start >= arguments.size) {
        return;
    }
    const u64 row = start / arguments.width;
    const float *weights = arguments.weights + row * arguments.chosen;
    const float *results = arguments.results + row * arguments.chosen * arguments.width + start % arguments.width;
    Pack sums = {};
#pragma unroll 8
    for (u32 choice = 0; choice < arguments.chosen; choice++) {
        const Pack values = Pack::at(results + u64(choice) * arguments.width);
        sums = Pack::of([&](int index) { return fmaf(weights[choice], values[index], sums[index]); });
    }
    sums.store(arguments.output + start);
}
