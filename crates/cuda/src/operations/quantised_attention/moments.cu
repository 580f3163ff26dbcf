// A block adds up each channel's values, and their squares, over its share of the rows.

constexpr u32 AT_ONCE = THREADS / SHARERS, DEPTH = 4;

KERNEL(attention_moments) {
    __shared__ float found[AT_ONCE][2 * CHANNELS];
    const u32 rows = blockIdx.z == QUERIES ? arguments.rows : arguments.positions, own = threadIdx.x / SHARERS;
    float sums[PIECE] = {}, squares[PIECE] = {};
    for (u32 first = blockIdx.x * DEPTH * AT_ONCE + own; first < rows; first += gridDim.x * DEPTH * AT_ONCE) {
        float pieces[DEPTH][PIECE];
#pragma unroll
        for (u32 depth = 0; depth < DEPTH; depth++) {
            load_piece(arguments, pieces[depth], min(first + depth * AT_ONCE, rows - 1));
        }
#pragma unroll
        for (u32 at = 0; at < DEPTH * PIECE; at++) {
            const float value = first + at / PIECE * AT_ONCE < rows ? pieces[at / PIECE][at % PIECE] : 0.0f;
            sums[at % PIECE] += value;
            squares[at % PIECE] = fmaf(value, value, squares[at % PIECE]);
        }
    }
#pragma unroll
    for (u32 at = 0; at < PIECE; at++) {
        found[own][threadIdx.x % SHARERS * PIECE + at] = sums[at];
        found[own][CHANNELS + threadIdx.x % SHARERS * PIECE + at] = squares[at];
    }
    __syncthreads();
    static_assert(THREADS == 2 * CHANNELS);
    float total = 0.0f;
    for (u32 other = 0; other < AT_ONCE; other++) {
        total += found[other][threadIdx.x];
    }
    // [heads, 3, shares, (sums, squares), CHANNELS]
    arguments.moments[((blockIdx.y * 3 + blockIdx.z) * gridDim.x + blockIdx.x) * THREADS + threadIdx.x] = total;
}
