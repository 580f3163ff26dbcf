// Neighbouring blocks take different tokens, and so share their weights in the cache.
KERNEL(linear_tiled) {
    const Matrix<FORMAT> weights = arguments.weights[0];
    const u32 token_tiles = (arguments.tokens + TOKENS - 1) / TOKENS;
    const u32 first_token = blockIdx.x % token_tiles * TOKENS, first_row = blockIdx.x / token_tiles * 2 * RUN;
    const u32 count = min(u32(TOKENS), arguments.tokens - first_token);
    float sums[TOKENS / 8][4];
    multiply_tile<IS_INTERLEAVED || IS_FP8 ? 2 : 1>(sums, {weights, first_row}, {weights, first_row + RUN},
                                                    arguments.input, count,
                                                    [&](u32 token) { return first_token + token; },
                                                    arguments.first_step, arguments.most_steps);
#pragma unroll
    for (u32 at = 0; at < TOKENS / 2; at++) {
        const u32 token = at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2,
                  row = first_row + at / 2 % 2 * RUN + threadIdx.x / 4;
        if (threadIdx.x < TEAM_THREADS && token < count && row < weights.rows) {
            arguments.epilogue(sums[at / 4][at % 4], arguments.output[u64(first_token + token) * weights.rows + row]);
        }
    }
}
