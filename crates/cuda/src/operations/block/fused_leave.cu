// The panels follow each other, and their gated sums are added to the residual stream.
struct Leaving {
    u32 own_row, entries[2] = {0, 0};

    DEVICE Leaving(const Arguments &arguments, u32 row) : own_row(row) {
        if (arguments.choices) {
            entries[0] = arguments.choices[min(row, arguments.rows - 1)];
            entries[1] = arguments.choices[min(row + 8, arguments.rows - 1)];
        }
    }

    static DEVICE Panel panel(const Arguments &arguments, u32 column, u32 side) {
        return {&arguments.weights, (2 * column + side) * PANEL_ROWS};
    }

    DEVICE void finish(const Arguments &arguments, Sums &sums, u32 column) const {
        constexpr u32 TILES = 2 * PANEL_ROWS / 8;
        const u32 first = 2 * PANEL_ROWS * column, own = threadIdx.x % 4 * 2;
        add_bias_to_tiles<TILES>(sums, 0, arguments.bias, first, arguments.width);
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const float *gates = arguments.gates + u64(entries[half]) * arguments.width;
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                const auto gate = Values<2>::at(gates + min(first + 8 * tile, arguments.width - 8) + own);
                sums[tile][2 * half] *= gate[0];
                sums[tile][2 * half + 1] *= gate[1];
            }
        }
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const u32 row = own_row + 8 * half;
            float *target = arguments.hidden + u64(row) * arguments.width + first + own;
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                if (row < arguments.rows && first + 8 * tile < arguments.width) {
                    add_to_memory(target + 8 * tile, sums[tile][2 * half], sums[tile][2 * half + 1]);
                }
            }
        }
    }
};

CLUSTER_KERNEL(leave_hopper) {
    multiply_tiles<Leaving>(arguments);
}
