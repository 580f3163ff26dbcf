// One matrix of each chosen expert, for a single pair or for a tile of `gather_pairs`.
BOUNDED_KERNEL(expert_product, RESIDENT_BLOCKS) {
    const u32 row_tiles = (arguments.weights.rows + TILE - 1) / TILE, tile = blockIdx.x / row_tiles;
    const auto pair = [&](u32 token) { return TOKENS == 1 ? tile : arguments.members[tile * TOKENS + token]; };
    const u32 tokens = TOKENS == 1 ? 1 : __popc(__ballot_sync(ALL_LANES, pair(threadIdx.x % WARP) != ~0u));
    const u32 expert = tokens == 0 ? ~0u : arguments.choices[pair(0)] - arguments.first;
    if (expert >= arguments.weights.count) {
        return;
    }
    const auto matrix = arguments.weights[expert];
    multiply(
        matrix, blockIdx.x % row_tiles * TILE, tokens,
        [&](u32 token) { return arguments.input + u64(pair(token) / arguments.pairs_per_input) * matrix.columns; },
        [&](u32 token, u32 row, float sum) {
            float &output = arguments.output[u64(pair(token)) * matrix.rows + row];
            output = arguments.activates ? arguments.activation(output, sum) : sum;
        });
}
