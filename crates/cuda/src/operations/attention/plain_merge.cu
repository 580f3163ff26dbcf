// Merges the blocks of one pass into a query's output, in order, and divides after the last that the query sees.
KERNEL(merge_blocks) {
    const u32 query = blockIdx.x, first = arguments.first_block;
    const u32 seen = (positions_seen(arguments, query / arguments.heads) + BLOCK - 1) / BLOCK;
    const u32 end = min(seen, first + arguments.blocks);
    if (end <= first) {
        return;
    }
    Softmax &carried = reinterpret_cast<Softmax *>(arguments.carried)[query];
    const Softmax before = first == 0 ? Softmax{LOWEST, 0.0f} : carried;
    __syncthreads();

    for (u32 channel = threadIdx.x; channel < arguments.value_width; channel += THREADS) {
        float &output = arguments.output[u64(query) * arguments.value_width + channel];
        Softmax softmax = before;
        float sum = first == 0 ? 0.0f : output;
#pragma unroll 8
        for (u32 block = first; block < end; block++) {
            const float *part = partial(arguments, query, block);
            sum = softmax.absorb({part[0], part[1]})(sum, part[2 + channel]);
        }
        output = end == seen ? sum / softmax.total : sum;
        if (channel == 0) {
            carried = softmax;
        }
    }
}
