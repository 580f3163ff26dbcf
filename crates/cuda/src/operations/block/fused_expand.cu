// The first panel holds gates, and the second what they are multiplied by.
struct Expansion {
    static constexpr bool PAIRS_PANELS = true;
    static constexpr u32 HALF = TILES / 2;
    u32 own_row;

    DEVICE Expansion(const Arguments &, u32 row) : own_row(row) {}

    static DEVICE Panel panel(const Arguments &, u32 column, u32 side) {
        return {side, column * PANEL_ROWS};
    }

    DEVICE void finish(const Arguments &arguments, Sums &sums, u32 column) const {
        const u32 first = min(8 * HALF * column, arguments.width);
        add_bias_to_tiles<HALF>(sums, 0, arguments.gate_bias, first, arguments.width);
        add_bias_to_tiles<HALF>(sums, HALF, arguments.up_bias, first, arguments.width);
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const u32 row = own_row + 8 * half;
            u16 *target = arguments.output + u64(row) * arguments.width + first;
            const u32 width = row < arguments.rows ? arguments.width - first : 0;
            store_row_of_tiles<HALF>(target, width, [&](int tile, int at) {
                return quick_silu(sums[tile][2 * half + at]) * sums[HALF + tile][2 * half + at];
            });
        }
    }
};

PRODUCT_KERNEL(expand_product, Expansion)
