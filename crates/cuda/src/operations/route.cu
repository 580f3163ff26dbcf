// Ranks the experts outside the best groups below all else. A thread takes a group.
DEVICE void exclude_groups(float *ranks, float *scores, u32 size, u32 groups, u32 kept) {
    const u32 group = threadIdx.x;
    if (group < groups) {
        float best = LOWEST, second = LOWEST;
        for (u32 expert = group * size; expert < (group + 1) * size; expert++) {
            second = fmaxf(second, fminf(best, ranks[expert]));
            best = fmaxf(best, ranks[expert]);
        }
        scores[group] = best + second;
    }
    __syncthreads();
    if (group < groups) {
        u32 place = 0;
        for (u32 rival = 0; rival < groups; rival++) {
            place += scores[rival] > scores[group] || (scores[rival] == scores[group] && rival < group);
        }
        for (u32 expert = group * size; place >= kept && expert < (group + 1) * size; expert++) {
            ranks[expert] = __uint_as_float(0xff800000u);
        }
    }
    __syncthreads();
}

// A block takes a row. A bound that the chosen experts must reach leaves few contenders, and each of those finds its
// place by counting the ones that beat it. No sum depends on how the work is divided, so this is also the exact form.
KERNEL(route) {
    __shared__ float leaders[THREADS];
    __shared__ u32 count;
    const u32 experts = arguments.experts, chosen = arguments.chosen, lane = threadIdx.x % WARP;
    float *probabilities = shared<float>(), *ranks = probabilities + experts, *winners = ranks + experts;
    u32 *contenders = reinterpret_cast<u32 *>(winners + chosen);
    const float *logits = arguments.logits + u64(blockIdx.x) * experts;

    // Every warp finds these for itself.
    float largest = LOWEST, total = 0.0f;
    if (arguments.is_softmax) {
        for (u32 expert = lane; expert < experts; expert += WARP) {
            largest = fmaxf(largest, logits[expert]);
        }
        largest = largest_of_lanes(largest);
        for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
            ranks[expert] = exact_exp(logits[expert] - largest);
        }
        __syncthreads();
        for (u32 expert = lane; expert < experts; expert += WARP) {
            total += ranks[expert];
        }
        total = sum_lanes(total);
        __syncthreads();
    }
    float leader = LOWEST;
#pragma unroll 4
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
        const float bias = arguments.bias ? arguments.bias[expert] : 0.0f;
        const float probability = arguments.is_softmax ? ranks[expert] / total : sigmoid(logits[expert]);
        probabilities[expert] = probability;
        leader = fmaxf(leader, ranks[expert] = fmaxf(probability + bias, LOWEST));
    }
    if (arguments.groups) {
        __syncthreads();
        exclude_groups(ranks, leaders, experts / arguments.groups, arguments.groups, arguments.kept_groups);
        leader = LOWEST;
        for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
            leader = fmaxf(leader, ranks[expert]);
        }
    }
    leaders[threadIdx.x] = leader;
    __syncthreads();

    // If the best experts of `chosen` lanes reach a rank, then all chosen experts do.
    if (threadIdx.x < WARP) {
#pragma unroll
        for (u32 warp = 1; warp < THREADS / WARP; warp++) {
            leader = fmaxf(leader, leaders[warp * WARP + lane]);
        }
        u32 reaching = 0;
#pragma unroll
        for (u32 other = 0; other < WARP; other++) {
            reaching += __shfl_sync(ALL_LANES, leader, other) >= leader;
        }
        const float bound = largest_of_lanes(reaching >= chosen ? leader : LOWEST);
        if (lane == 0) {
            leaders[0] = bound;
            count = 0;
        }
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
        if (ranks[expert] >= leaders[0]) {
            contenders[atomicAdd(&count, 1u)] = expert;
        }
    }
    __syncthreads();

    for (u32 index = threadIdx.x / WARP; index < count; index += THREADS / WARP) {
        const u32 expert = contenders[index];
        u32 place = 0;
        for (u32 first = 0; first < count; first += WARP) {
            const u32 rival = first + lane < count ? contenders[first + lane] : expert;
            const bool is_beaten = ranks[rival] > ranks[expert] || (ranks[rival] == ranks[expert] && rival < expert);
            place += __popc(__ballot_sync(ALL_LANES, is_beaten));
        }
        if (lane == 0 && place < chosen) {
            arguments.choices[u64(blockIdx.x) * chosen + place] = expert;
            winners[place] = probabilities[expert];
        }
    }
    __syncthreads();

    for (u32 place = threadIdx.x; place < chosen; place += THREADS) {
        float sum = 0.0f;
#pragma unroll 8
        for (u32 other = 0; other < chosen; other++) {
            sum += winners[other];
        }
        const float divisor = arguments.renormalises ? sum + 1e-20f : 1.0f;
        arguments.weights[u64(blockIdx.x) * chosen + place] = winners[place] / divisor * arguments.scale;
    }
}
