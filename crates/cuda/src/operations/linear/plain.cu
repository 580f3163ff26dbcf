BOUNDED_KERNEL(linear, RESIDENT_BLOCKS) {
    const u32 head = blockIdx.z, heads = arguments.weights.count, carried = arguments.carried;
    const u32 first_token = (blockIdx.y * arguments.band + blockIdx.x % arguments.band) * TOKENS;
    const u32 first_row = blockIdx.x / arguments.band * TILE;
    if (first_token >= arguments.tokens) {
        return;
    }
    const auto matrix = arguments.weights[head];
    const u32 tokens = min(u32(TOKENS), arguments.tokens - first_token);
    const auto part = [&](u32 token) { return u64(first_token + token) * heads + head; };
    const auto input = [&](u32 token) { return arguments.input + part(token) * (matrix.columns + carried); };
    const auto output = [&](u32 token) { return arguments.output + part(token) * (matrix.rows + carried); };

    multiply(matrix, first_row, tokens, input,
             [&](u32 token, u32 row, float sum) { arguments.epilogue(sum, output(token)[row]); });
    for (u32 index = threadIdx.x; first_row == 0 && index < tokens * carried; index += THREADS) {
        const u32 token = index / carried, channel = index % carried;
        output(token)[matrix.rows + channel] = input(token)[matrix.columns + channel];
    }
}
