// A team of `TEAM` threads, which is a warp or a whole block, takes a row in packs of `PACK` values.

using Pack = Values<PACK>;

DEVICE u64 row_of_team() {
    return u64(blockIdx.x) * (THREADS / TEAM) + threadIdx.x / TEAM;
}

// Calls `visit(step, column)` for each of this thread's packs.
template <typename Visit> DEVICE void for_packs(u32 width, Visit visit) {
    const u32 first = threadIdx.x % TEAM * PACK;
    if constexpr (KEPT > 0) {
#pragma unroll
        for (u32 step = 0; step < KEPT; step++) {
            if (first + step * TEAM * PACK < width) {
                visit(step, first + step * TEAM * PACK);
            }
        }
    } else {
#pragma unroll 4
        for (u32 column = first; column < width; column += TEAM * PACK) {
            visit(0, column);
        }
    }
}

// This thread's packs of a row. If they are kept, all their loads start at once, when it is made.
struct Row {
    const float *source;
    Pack kept[KEPT ? KEPT : 1];

    Row() = default;

    DEVICE Row(const float *source, u32 width) : source(source), kept() {
        if constexpr (KEPT > 0) {
            for_packs(width, [&](u32 step, u32 column) { kept[step] = Pack::at(source + column); });
        }
    }

    DEVICE Pack operator()(u32 step, u32 column) const {
        return KEPT > 0 ? kept[step] : Pack::at(source + column);
    }
};

// Adds each of the values up over the team.
template <u32 COUNT> DEVICE void sum_over_team(float (&sums)[COUNT]) {
#pragma unroll
    for (u32 index = 0; index < COUNT; index++) {
        sums[index] = sum_lanes(sums[index]);
    }
    if constexpr (TEAM > WARP) {
        __shared__ float parts[COUNT][TEAM / WARP];
        const u32 lane = threadIdx.x % WARP;
        __syncthreads();
#pragma unroll
        for (u32 index = 0; index < COUNT; index++) {
            if (lane == 0) {
                parts[index][threadIdx.x / WARP] = sums[index];
            }
        }
        __syncthreads();
#pragma unroll
        for (u32 index = 0; index < COUNT; index++) {
            sums[index] = sum_lanes(lane < TEAM / WARP ? parts[index][lane] : 0.0f);
        }
    }
}

// Calls `visit(values)` with the rows' values at each column that this thread must add to its sums. If they are
// `EXACT`, the team's first warp is the reference's lanes.
template <u32 COUNT, typename Visit> DEVICE void for_terms(const Row (&rows)[COUNT], u32 width, Visit visit) {
    if constexpr (EXACT) {
        if (threadIdx.x % TEAM >= WARP) {
            return;
        }
        // Whole batches need no tests, so all their loads can be under way at once.
        constexpr u32 BATCH = KEPT == 0 ? 32 : TEAM == WARP ? 4 : 16;
        u32 column = threadIdx.x % WARP;
        const auto fetch = [&](u32 step) {
            return Values<COUNT>::of([&](u32 row) { return (rows[row].source + column)[step * WARP]; });
        };
        for (; column + (BATCH - 1) * WARP < width; column += BATCH * WARP) {
            Values<COUNT> batch[BATCH];
#pragma unroll
            for (u32 step = 0; step < BATCH; step++) {
                batch[step] = fetch(step);
            }
#pragma unroll
            for (u32 step = 0; step < BATCH; step++) {
                visit(batch[step]);
            }
        }
        for (; column < width; column += WARP) {
            visit(fetch(0));
        }
    } else {
        for_packs(width, [&](u32 step, u32 column) {
#pragma unroll
            for (int index = 0; index < PACK; index++) {
                visit(Values<COUNT>::of([&](u32 row) { return rows[row](step, column)[index]; }));
            }
        });
    }
}

// What `sum = add(sum, value)` makes of a whole row.
template <typename Add> DEVICE float sum_of_row(const Row &row, u32 width, Add add) {
    float sums[1] = {};
    const Row rows[] = {row};
    for_terms(rows, width, [&](Values<1> values) { sums[0] = add(sums[0], values[0]); });
    sum_over_team(sums);
    return sums[0];
}

// The `inverse_rms` of a row less its `mean`.
DEVICE float inverse_rms_of_row(const Row &row, u32 width, float epsilon, float mean = 0.0f) {
    const auto add = [&](float sum, float value) { return fmaf(value - mean, value - mean, sum); };
    return inverse_rms(sum_of_row(row, width, add), width, epsilon);
}

