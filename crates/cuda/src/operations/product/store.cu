// The panels follow each other. Their sums are stored in BF16 if it `ROUNDS`, and else go through an epilogue.
struct Storing {
    static constexpr bool PAIRS_PANELS = false;
    u32 own_row;

    DEVICE Storing(const Arguments &, u32 row) : own_row(row) {}

    static DEVICE Panel panel(const Arguments &, u32 column, u32 side) {
        return {0, (2 * column + side) * PANEL_ROWS};
    }

    DEVICE void finish(const Arguments &arguments, Sums &sums, u32 column) const {
        const u32 outputs = arguments.matrices[0].rows, first = min(8 * TILES * column, outputs);
        const bool adds = arguments.epilogue.kind == Epilogue::Accumulate;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const u32 row = own_row + 8 * half, width = row < arguments.rows ? outputs - first : 0;
            const u64 start = u64(row) * arguments.output_stride + first;
            if constexpr (ROUNDS) {
                store_row_of_tiles<TILES>(static_cast<u16 *>(arguments.output) + start, width,
                                          [&](int tile, int at) { return sums[tile][2 * half + at]; });
            } else {
#pragma unroll
                for (u32 tile = 0; tile < TILES; tile++) {
                    const u32 own = 8 * tile + threadIdx.x % 4 * 2;
                    float *target = static_cast<float *>(arguments.output) + start + own;
                    if (own < width) {
                        auto pair = adds ? Values<2>::at(target) : Values<2>{};
                        arguments.epilogue(sums[tile][2 * half], pair.values[0]);
                        arguments.epilogue(sums[tile][2 * half + 1], pair.values[1]);
                        pair.store(target);
                    }
                }
            }
        }
    }
};

PRODUCT_KERNEL(store_product, Storing)
