// The panels follow each other, and their sums, gated if there are gates, are added to the residual stream.
struct Leaving {
    static constexpr bool PAIRS_PANELS = false;
    u32 own_row, entries[2] = {0, 0};

    DEVICE Leaving(const Arguments &arguments, u32 row) : own_row(row) {
        if (arguments.choices) {
            entries[0] = arguments.choices[min(row, arguments.rows - 1)];
            entries[1] = arguments.choices[min(row + 8, arguments.rows - 1)];
        }
    }

    static DEVICE Panel panel(const Arguments &, u32 column, u32 side) {
        return {0, (2 * column + side) * PANEL_ROWS};
    }

    DEVICE void finish(const Arguments &arguments, Sums &sums, u32 column) const {
        const u32 width = arguments.width, first = min(8 * TILES * column, width), own = first + threadIdx.x % 4 * 2;
        // Calls `visit(two sums, their place, whether they are real)` for the lane's pairs in two rows of a table.
        const auto for_each_pair = [&](auto *table, u32 upper, u32 lower, auto visit) {
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                auto *row = table + u64(half == 0 ? upper : lower) * width + own;
                const u32 count = own_row + 8 * half < arguments.rows ? width - first : 0;
#pragma unroll
                for (u32 tile = 0; tile < TILES; tile++) {
                    visit(sums[tile] + 2 * half, row + 8 * tile, 8 * tile < count);
                }
            }
        };
        add_bias_to_tiles<TILES>(sums, 0, arguments.bias, first, width);
        if (arguments.gates) {
            for_each_pair(arguments.gates, entries[0], entries[1], [](float *pair, const float *gates, bool is_real) {
                const auto gate = is_real ? Values<2>::at(gates) : Values<2>{};
                pair[0] *= gate[0], pair[1] *= gate[1];
            });
        }
#if ARCHITECTURE == 90
        for_each_pair(arguments.hidden, own_row, own_row + 8, [](float *pair, float *target, bool is_real) {
            add_to_memory_if(is_real, target, pair[0], pair[1]);
        });
#else
        // Without the barrier, the compiler makes each load wait for a store.
        for_each_pair(arguments.hidden, own_row, own_row + 8, [](float *pair, float *target, bool is_real) {
            const auto old = is_real ? Values<2>::at(target) : Values<2>{};
            pair[0] += old[0], pair[1] += old[1];
        });
        __syncwarp();
        for_each_pair(arguments.hidden, own_row, own_row + 8, [](float *pair, float *target, bool is_real) {
            if (is_real) {
                Values<2>{pair[0], pair[1]}.store(target);
            }
        });
#endif
    }
};

PRODUCT_KERNEL(leave_product, Leaving)
