KERNEL(copy_memory) {
    const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
    arguments.output[index] = arguments.input[index];
}
