// A block takes 16 tokens for each warp, and `SIDE` rows of one head's matrix. Reading and writing f32 bounds it, so
// each input is multiplied as the sum of two BF16 values at no cost in time.

KERNEL(head_linear_tiled) {
    // The extra piece spreads the rows over the banks.
    auto &staged = *shared<uint4[SIDE][SIDE / 8 + 1]>();
    const u32 rows = arguments.weights.rows, columns = arguments.weights.columns, heads = arguments.weights.count;
    const u32 row_tiles = (rows + SIDE - 1) / SIDE, first_row = blockIdx.x % row_tiles * SIDE,
              head = blockIdx.x / row_tiles % heads;
    const u32 lane = threadIdx.x % WARP,
              token = (blockIdx.x / row_tiles / heads * THREADS + threadIdx.x) / WARP * 16 + lane / 4;
    const uint4 *weights = reinterpret_cast<const uint4 *>(arguments.weights[head].codes);
    const auto place = [&](u32 which) { return u64(min(token + 8 * which, arguments.tokens - 1)) * heads + head; };
    const float *inputs[2] = {arguments.input + place(0) * (columns + arguments.carried),
                              arguments.input + place(1) * (columns + arguments.carried)};

    float sums[SIDE / 8][4] = {};
    for (u32 first = 0; first < columns; first += SIDE) {
        __syncthreads();
        for (u32 piece = threadIdx.x; piece < SIDE * SIDE / 8; piece += THREADS) {
            const u32 row = first_row + piece / (SIDE / 8), column = first + piece % (SIDE / 8) * 8;
            const bool is_real = row < rows && column < columns;
            start_copy(&staged[row - first_row][piece % (SIDE / 8)],
                       weights + (is_real ? (u64(row) * columns + column) / 8 : 0), is_real);
        }
        commit_copies();
        Values<2> pairs[SIDE / 4];
#pragma unroll
        for (u32 at = 0; at < SIDE / 4; at++) {
            const u32 column = first + at / 2 * 8 + lane % 4 * 2;
            pairs[at] = column < columns ? Values<2>::at(inputs[at % 2] + column) : Values<2>{};
        }
        await_copies<0>();
        __syncthreads();
#pragma unroll
        for (u32 step = 0; step < SIDE / 16; step++) {
            u32 left[2][4], right[4];
#pragma unroll
            for (u32 at = 0; at < 4; at++) {
                split_pair(pairs[4 * step + at][0], pairs[4 * step + at][1], left[0][at], left[1][at]);
            }
#pragma unroll
            for (u32 tile = 0; tile < SIDE / 8; tile += 2) {
                load_matrices(right, &staged[8 * tile + lane / 16 * 8 + lane % 8][2 * step + lane / 8 % 2]);
#pragma unroll
                for (u32 at = 0; at < 4; at++) {
                    multiply_bf16(sums[tile + at % 2], left[at / 2], right[at % 2 * 2], right[at % 2 * 2 + 1]);
                }
            }
        }
    }

#pragma unroll
    for (u32 which = 0; which < 2; which++) {
        if (token + 8 * which >= arguments.tokens) {
            continue;
        }
        float *output = arguments.output + place(which) * (rows + arguments.carried);
#pragma unroll
        for (u32 tile = 0; tile < SIDE / 8; tile++) {
            const u32 row = first_row + 8 * tile + lane % 4 * 2;
            if (row < rows) {
                Values<2>{sums[tile][2 * which], sums[tile][2 * which + 1]}.store(output + row);
            }
        }
        // The row tiles share the channels that are copied.
        for (u32 channel = first_row / SIDE * 8 + lane % 4 * 2; channel < arguments.carried; channel += 8 * row_tiles) {
            Values<2>::at(inputs[which] + columns + channel).store(output + rows + channel);
        }
    }
}
