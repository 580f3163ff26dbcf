// A block finds each channel's `Moments` over its share of the rows.

constexpr u32 AT_ONCE = THREADS / SHARERS, DEPTH = 4;

KERNEL(attention_moments) {
    __shared__ Moments found[AT_ONCE][PIECE][SHARERS];
    const u32 rows = blockIdx.z == QUERIES ? arguments.rows : arguments.positions, own = threadIdx.x / SHARERS;
    Moments moments[PIECE];
    for (Moments &each : moments) {
        each = Moments::none();
    }
    for (u32 first = blockIdx.x * DEPTH * AT_ONCE + own; first < rows; first += gridDim.x * DEPTH * AT_ONCE) {
        float pieces[DEPTH][PIECE];
#pragma unroll
        for (u32 depth = 0; depth < DEPTH; depth++) {
            load_piece(arguments, pieces[depth], min(first + depth * AT_ONCE, rows - 1));
        }
#pragma unroll
        for (u32 at = 0; at < DEPTH * PIECE; at++) {
            const float value = pieces[at / PIECE][at % PIECE];
            const float counted = first + at / PIECE * AT_ONCE < rows ? value : 0.0f;
            moments[at % PIECE].merge({counted, counted * counted, value, value});
        }
    }
#pragma unroll
    for (u32 at = 0; at < PIECE; at++) {
        found[own][at][threadIdx.x % SHARERS] = moments[at];
    }
    __syncthreads();
    if (threadIdx.x < CHANNELS) {
        Moments all = Moments::none();
        for (u32 other = 0; other < AT_ONCE; other++) {
            all.merge(found[other][threadIdx.x / SHARERS][threadIdx.x % SHARERS]);
        }
        // [heads, 3, shares, CHANNELS]
        const u32 share = (blockIdx.y * 3 + blockIdx.z) * gridDim.x + blockIdx.x;
        const u32 channel = threadIdx.x % SHARERS * PIECE + threadIdx.x / SHARERS;
        static_cast<Moments *>(arguments.moments)[share * CHANNELS + channel] = all;
    }
}
