// A thread takes a channel. The blocks along y take a row.
KERNEL(combine_and_add) {
    const u32 channel = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * arguments.chosen;
    if (channel >= arguments.width) {
        return;
    }
    const u64 place = u64(blockIdx.y) * arguments.width + channel;
    const float total = arguments.total[place];
    float sum = 0.0f;
#pragma unroll 8
    for (u32 pair = first; pair < first + arguments.chosen; ++pair) {
        sum = fmaf(arguments.weights[pair], arguments.results[u64(pair) * arguments.width + channel], sum);
    }
    arguments.output[place] = sum;
    arguments.total[place] = total + arguments.share * sum;
}
