// Reads each candidate once, a few at a time, and keeps a running softmax.
KERNEL(mix_in_one_pass) {
    constexpr u32 BATCH = 3;
    const u64 row = row_of_team();
    if (row >= arguments.rows) {
        return;
    }
    const u32 width = arguments.width;
    Row candidates[BATCH];
    const auto fetch = [&](u64 index) {
        return Row(candidate(arguments, row, index), index <= arguments.blocks ? width : 0);
    };
#pragma unroll
    for (u32 index = 0; index < BATCH; index++) {
        candidates[index] = fetch(index);
    }
    const Row norm(arguments.norm, width), projection(arguments.projection, width);
    Pack direction[KEPT], mixed[KEPT] = {};
#pragma unroll
    for (u32 step = 0; step < KEPT; step++) {
        direction[step] = Pack::of([&](int at) { return norm.kept[step][at] * projection.kept[step][at]; });
    }

    float largest = LOWEST, total = 0.0f;
    for (u32 first = 0; first <= arguments.blocks; first += BATCH) {
        // For each candidate, its product with the direction and with itself.
        float sums[2 * BATCH] = {};
#pragma unroll
        for (u32 index = 0; index < BATCH; index++) {
#pragma unroll
            for (u32 at = 0; at < KEPT * PACK; at++) {
                const float value = candidates[index].kept[at / PACK][at % PACK];
                sums[2 * index] = fmaf(value, direction[at / PACK][at % PACK], sums[2 * index]);
                sums[2 * index + 1] = fmaf(value, value, sums[2 * index + 1]);
            }
        }
        sum_over_team(sums);
#pragma unroll
        for (u32 index = 0; index < BATCH; index++) {
            if (first + index <= arguments.blocks) {
                const float score = sums[2 * index] * inverse_rms(sums[2 * index + 1], width, arguments.epsilon);
                const float merged = fmaxf(largest, score);
                const float earlier = exact_exp(largest - merged), share = exact_exp(score - merged);
                largest = merged;
                total = fmaf(earlier, total, share);
#pragma unroll
                for (u32 step = 0; step < KEPT; step++) {
                    const Pack values = candidates[index].kept[step];
                    mixed[step] = Pack::of([&](int at) { return fmaf(share, values[at], earlier * mixed[step][at]); });
                }
            }
            candidates[index] = fetch(first + BATCH + index);
        }
    }

    const float inverse = 1.0f / total;
    for_packs(width, [&](u32 step, u32 column) {
        Pack::of([&](int at) { return mixed[step][at] * inverse; }).store(arguments.output + row * width + column);
    });
}
