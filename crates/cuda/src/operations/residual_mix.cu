// A block takes a row, and a warp scores a candidate.
KERNEL(residual_mix) {
    __shared__ float scores[MOST_SAVED + 1];
    const u64 row = blockIdx.x;
    const u32 width = arguments.width, count = arguments.blocks + 1;
    const auto candidate = [&](u64 index) {
        return index < arguments.blocks ? arguments.saved + (index * arguments.rows + row) * width
                                        : arguments.running + row * width;
    };

    for (u32 index = threadIdx.x / WARP; index < count; index += THREADS / WARP) {
        const float *values = candidate(index);
        float along = 0.0f, squares = 0.0f;
#pragma unroll 16
        for (u32 column = threadIdx.x % WARP; column < width; column += WARP) {
            along = fmaf(values[column], arguments.norm[column] * arguments.projection[column], along);
            squares = fmaf(values[column], values[column], squares);
        }
        const float score = sum_lanes(along) * inverse_rms(sum_lanes(squares), width, arguments.epsilon);
        if (threadIdx.x % WARP == 0) {
            scores[index] = score;
        }
    }
    __syncthreads();

    float largest = LOWEST, total = 0.0f;
    for (u32 index = 0; index < count; index++) {
        largest = fmaxf(largest, scores[index]);
    }
    for (u32 index = 0; index < count; index++) {
        total += exact_exp(scores[index] - largest);
    }
    __syncthreads();
    if (threadIdx.x < count) {
        scores[threadIdx.x] = exact_exp(scores[threadIdx.x] - largest) / total;
    }
    __syncthreads();

    for (u32 column = threadIdx.x; column < width; column += THREADS) {
        float sum = 0.0f;
#pragma unroll 4
        for (u32 index = 0; index < count; index++) {
            sum = fmaf(scores[index], candidate(index)[column], sum);
        }
        arguments.output[row * width + column] = sum;
    }
}
