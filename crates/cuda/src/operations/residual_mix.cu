// A block takes some columns of a row, and finds the row's softmax for itself.
KERNEL(mix_candidates) {
    using Pack = Values<PACK>;
    constexpr u32 BATCH = 9;
    __shared__ float scores[THREADS], powers[THREADS], shares[THREADS];
    const u64 row = blockIdx.x;
    const u32 count = arguments.blocks + 1, column = (blockIdx.y * THREADS + threadIdx.x) * PACK;
    const float score = threadIdx.x < count ? arguments.scores[row * count + threadIdx.x] : 0.0f;
    Pack values[BATCH] = {}, sums = {};
    const auto fetch = [&](u32 first) {
#pragma unroll
        for (u32 index = 0; index < BATCH; index++) {
            if (first + index < count && column < arguments.width) {
                values[index] = Pack::at(candidate(arguments, row, first + index) + column);
            }
        }
    };
    fetch(0);

    float largest = LOWEST, total = 0.0f;
    scores[threadIdx.x] = score;
    __syncthreads();
    for (u32 index = 0; index < count; index++) {
        largest = fmaxf(largest, scores[index]);
    }
    powers[threadIdx.x] = exact_exp(score - largest);
    __syncthreads();
    for (u32 index = 0; index < count; index++) {
        total += powers[index];
    }
    shares[threadIdx.x] = powers[threadIdx.x] / total;
    __syncthreads();

    for (u32 first = 0; first < count; first += BATCH) {
#pragma unroll
        for (u32 index = 0; index < BATCH; index++) {
            if (first + index < count) {
                sums = Pack::of([&](int at) { return fmaf(shares[first + index], values[index][at], sums[at]); });
            }
        }
        fetch(first + BATCH);
    }
    if (column < arguments.width) {
        sums.store(arguments.output + row * arguments.width + column);
    }
}
