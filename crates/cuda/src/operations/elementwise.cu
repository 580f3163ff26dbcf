KERNEL(add) {
    const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
    if (index < arguments.size) {
        arguments.target[index] += arguments.scale * arguments.input[index];
    }
}
