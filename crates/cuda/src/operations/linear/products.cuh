// Products of `TILE` rows of a matrix with up to `TOKENS` inputs, by a block of eight warps, in the order of `dot`: a
// warp's lanes are the reference's, and each of its threads keeps that lane's sum for many products.
//
// `input(token)` points to an input, and `emit(token, row, sum)` takes a result. Rows and tokens beyond the last repeat
// it, and are dropped at the end.

constexpr u32 TILE = 32;
// A tile needs all of a multiprocessor's registers.
constexpr u32 RESIDENT_BLOCKS = TOKENS == TILE ? 1 : 2;

// Straight from memory, a few rows to a warp.
template <typename Weights, typename Input, typename Emit>
DEVICE void multiply_few(const Weights &matrix, u32 first_row, u32 tokens, Input input, Emit emit) {
    constexpr u32 ROWS = TILE / (THREADS / WARP), STEPS = TOKENS > 1 ? 4 : Weights::FORMAT <= Format::Bf16 ? 16 : 8;
    const u32 lane = threadIdx.x % WARP, row = first_row + threadIdx.x / WARP * ROWS;
    if (row >= matrix.rows) {
        return;
    }
    Strand<Weights::FORMAT> strands[ROWS];
    const float *inputs[TOKENS];
#pragma unroll
    for (u32 index = 0; index < ROWS; index++) {
        strands[index] = matrix.strand(min(row + index, matrix.rows - 1), lane);
    }
#pragma unroll
    for (u32 token = 0; token < TOKENS; token++) {
        inputs[token] = input(min(token, tokens - 1)) + lane;
    }

    float sums[TOKENS * ROWS] = {};
    const auto add = [&](u64 step, const Encoded (&encoded)[ROWS]) {
#pragma unroll
        for (u32 index = 0; index < TOKENS * ROWS; index++) {
            const float weight = strands[index % ROWS].decode(encoded[index % ROWS]);
            sums[index] = fmaf(weight, inputs[index / ROWS][step * WARP], sums[index]);
        }
    };
    const auto fetch = [&](u64 step, Encoded (&encoded)[ROWS]) {
#pragma unroll
        for (u32 index = 0; index < ROWS; index++) {
            encoded[index] = strands[index].fetch(step);
        }
    };
    Encoded encoded[STEPS][ROWS];
    u64 step = 0;
    for (; step + STEPS <= matrix.columns / WARP; step += STEPS) {
#pragma unroll
        for (u32 ahead = 0; ahead < STEPS; ahead++) {
            fetch(step + ahead, encoded[ahead]);
        }
#pragma unroll
        for (u32 ahead = 0; ahead < STEPS; ahead++) {
            add(step + ahead, encoded[ahead]);
        }
    }
    for (; step * WARP + lane < matrix.columns; step++) {
        fetch(step, encoded[0]);
        add(step, encoded[0]);
    }

    sum_lanes_of_each(sums, [&](u32 index, float sum) {
        if (index / ROWS < tokens && row + index % ROWS < matrix.rows) {
            emit(index / ROWS, row + index % ROWS, sum);
        }
    });
}

// Through shared memory, where each weight is decoded once for all tokens. A warp multiplies 16 rows by 8 tokens.
template <typename Weights, typename Input, typename Emit>
DEVICE void multiply_tile(const Weights &matrix, u32 first_row, u32 tokens, Input input, Emit emit) {
    constexpr u32 ROWS = 16, OWN_TOKENS = 8, STEPS = 4, STAGED = TILE / (THREADS / WARP);
    // Four consecutive steps of each lane.
    __shared__ float4 weights[TILE][WARP], inputs[TILE][WARP];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u32 own_row = warp % (TILE / ROWS) * ROWS, own_token = warp / (TILE / ROWS) * OWN_TOKENS;

    Strand<Weights::FORMAT> strands[STAGED];
    const float *sources[STAGED];
#pragma unroll
    for (u32 index = 0; index < STAGED; index++) {
        strands[index] = matrix.strand(min(first_row + warp * STAGED + index, matrix.rows - 1), lane);
        sources[index] = input(min(warp * STAGED + index, tokens - 1)) + lane;
    }
    const auto is_real = [&](u32 step) { return step * WARP + lane < matrix.columns; };
    Encoded encoded[STAGED][STEPS] = {};
    float values[STAGED][STEPS] = {};
    const auto fetch = [&](u32 first_step) {
#pragma unroll
        for (u32 index = 0; index < STAGED * STEPS; index++) {
            const u32 line = index / STEPS, step = index % STEPS;
            if (is_real(first_step + step)) {
                encoded[line][step] = strands[line].fetch(u64(first_step) + step);
                values[line][step] = sources[line][(u64(first_step) + step) * WARP];
            }
        }
    };

    float sums[OWN_TOKENS * ROWS] = {};
    fetch(0);
    for (u32 step = 0; step * WARP < matrix.columns; step += STEPS) {
        __syncthreads();
#pragma unroll
        for (u32 line = 0; line < STAGED; line++) {
            // Beyond the last column the product is −0, the one number whose addition changes no sum.
            const auto weight = [&](u32 at) {
                return is_real(step + at) ? strands[line].decode(encoded[line][at]) : -0.0f;
            };
            const auto value = [&](u32 at) { return is_real(step + at) ? values[line][at] : 0.0f; };
            weights[warp * STAGED + line][lane] = make_float4(weight(0), weight(1), weight(2), weight(3));
            inputs[warp * STAGED + line][lane] = make_float4(value(0), value(1), value(2), value(3));
        }
        __syncthreads();
        fetch(step + STEPS);
        if (own_token < tokens) {
            float4 own[OWN_TOKENS];
#pragma unroll
            for (u32 token = 0; token < OWN_TOKENS; token++) {
                own[token] = inputs[own_token + token][lane];
            }
#pragma unroll
            for (u32 row = 0; row < ROWS; row++) {
                const float4 weight = weights[own_row + row][lane];
#pragma unroll
                for (u32 token = 0; token < OWN_TOKENS; token++) {
                    float &sum = sums[token * ROWS + row];
                    sum = fmaf(weight.y, own[token].y, fmaf(weight.x, own[token].x, sum));
                    sum = fmaf(weight.w, own[token].w, fmaf(weight.z, own[token].z, sum));
                }
            }
        }
    }

    sum_lanes_of_each(sums, [&](u32 index, float sum) {
        const u32 token = own_token + index / ROWS, row = first_row + own_row + index % ROWS;
        if (token < tokens && row < matrix.rows) {
            emit(token, row, sum);
        }
    });
}

template <typename Weights, typename Input, typename Emit>
DEVICE void multiply(const Weights &matrix, u32 first_row, u32 tokens, Input input, Emit emit) {
    if constexpr (TOKENS == TILE) {
        multiply_tile(matrix, first_row, tokens, input, emit);
    } else {
        multiply_few(matrix, first_row, tokens, input, emit);
    }
}

