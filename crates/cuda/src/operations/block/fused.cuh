// A product whose sums never leave the registers. A block stays on its multiprocessor and takes one tile after another:
// 128 rows by two panels of `PANEL_ROWS` outputs, which may come from different matrices.
//
// A `Form` says where the panels come from, and what becomes of the sums of a lane's two rows, which lie eight apart.
// It is made before the sums are, so that what it loads for those rows has come by then.

constexpr u32 TILE_ROWS = 64 * CONSUMERS;
constexpr u32 INPUT_BYTES = TILE_ROWS * BOX_ROW_BYTES, PANEL_BYTES = PANEL_ROWS * BOX_ROW_BYTES;

using ProductRing = Ring<STAGES, INPUT_BYTES + 2 * PANEL_BYTES, CLUSTER>;
using Sums = float[2 * PANEL_ROWS / 8][4];

// Rows of a matrix of weights.
struct Panel {
    const TensorMap *map;
    u32 first;
};

// This block's tile of a cluster's pair. Pairs go down a band of rows, which the cache holds, before they move on.
struct Tile {
    static constexpr u32 BAND = 16;
    u32 first_row, column;
    // Tiles above each other share their weights, which saves most. Those of an odd last row share their input.
    bool is_stacked;

    DEVICE Tile(const Arguments &arguments, u32 index) {
        static_assert(CLUSTER == 2);
        const u32 above = index / (BAND / 2 * arguments.across) * BAND, rank = blockIdx.x % 2;
        const u32 height = min(BAND, (arguments.rows + TILE_ROWS - 1) / TILE_ROWS - above);
        // Two columns hold `height` pairs: those of the first, the one that lies across, and those of the second.
        const u32 place = index - above / 2 * arguments.across, pair = place % height, second = (height + 1) / 2;
        is_stacked = pair < height / 2 || pair >= second;
        first_row = (above + (is_stacked ? pair % second * 2 + rank : height - 1)) * TILE_ROWS;
        column = place / height * 2 + (is_stacked ? pair / second : rank);
    }
};

template <typename Form> DEVICE void produce(const Arguments &arguments, ProductRing ring) {
    constexpr u32 HALF_ROWS = TILE_ROWS / 2, HALF_BYTES = INPUT_BYTES / 2;
    const u32 rank = blockIdx.x % CLUSTER;
    u32 count = 0;
    for (u32 index = blockIdx.x / CLUSTER; index < arguments.tile_pairs; index += gridDim.x / CLUSTER) {
        const Tile tile(arguments, index);
        const Panel own = Form::panel(arguments, tile.column, rank);
        const Panel other = Form::panel(arguments, tile.column, 1 - rank);
        const u32 own_row = tile.first_row + rank * HALF_ROWS, other_row = own_row ^ HALF_ROWS;
#pragma unroll 1
        for (u32 column = 0; column < arguments.columns; column += BOX_COLUMNS, count++) {
            ring.claim(count);
            if (tile.is_stacked) {
                ring.fill<CLUSTER>(count, INPUT_BYTES + rank * PANEL_BYTES, *own.map, column, 0, own.first);
                ring.fill<1>(count, rank * HALF_BYTES, arguments.input, column, 0, own_row);
                ring.fill<1>(count, (1 - rank) * HALF_BYTES, arguments.input, column, 0, other_row);
            } else {
                ring.fill<CLUSTER>(count, rank * HALF_BYTES, arguments.input, column, 0, own_row);
                ring.fill<1>(count, INPUT_BYTES + rank * PANEL_BYTES, *own.map, column, 0, own.first);
                ring.fill<1>(count, INPUT_BYTES + (1 - rank) * PANEL_BYTES, *other.map, column, 0, other.first);
            }
        }
    }
}

template <typename Form> DEVICE void consume(const Arguments &arguments, ProductRing ring, u32 warp) {
    const u32 consumer = warp / 4;
    u32 count = 0;
    for (u32 index = blockIdx.x / CLUSTER; index < arguments.tile_pairs; index += gridDim.x / CLUSTER) {
        const Tile tile(arguments, index);
        const Form form(arguments, tile.first_row + 16 * warp + threadIdx.x % WARP / 4);
        Sums sums;
#pragma unroll 1
        for (u32 column = 0; column < arguments.columns; column += BOX_COLUMNS, count++) {
            const Descriptor left(ring.tile(count) + 64 * consumer * BOX_ROW_BYTES);
            const Descriptor right(ring.tile(count) + INPUT_BYTES);
            ring.await(count);
            open_products();
#pragma unroll
            for (u32 step = 0; step < BOX_COLUMNS / 16; step++) {
                start_product(sums, left.at(32 * step), right.at(32 * step), step > 0 || column > 0);
            }
            commit_products();
            await_products<1>();
            if (column > 0) {
                ring.release(count - 1);
            }
        }
        await_products<0>();
        pin(sums);
        ring.release(count - 1);
        form.finish(arguments, sums, tile.column);
    }
}

template <typename Form> DEVICE void multiply_tiles(const Arguments &arguments) {
    const u32 start = shared_address(shared<u8>());
    const ProductRing ring = {start, start + ProductRing::TILE_BYTES};
    if (threadIdx.x == 0) {
        ring.prepare();
    }
    meet_cluster();
    await_previous();
    const u32 warp = warp_index();
    if (warp < 4) {
        become_producer();
        if (threadIdx.x == 0) {
            produce<Form>(arguments, ring);
        }
    } else {
        become_consumer();
        consume<Form>(arguments, ring, warp - 4);
    }
    // A block must stay for as long as another may release its tiles.
    meet_cluster();
}

// Adds the `count` values of a bias, if there is one, to `TILES` tiles of the sums from `first` on.
template <u32 TILES> DEVICE void add_bias_to_tiles(Sums &sums, u32 first, const float *bias, u32 start, u32 count) {
    if (bias) {
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) {
            const auto terms = Values<2>::at(bias + min(start + 8 * tile, count - 8) + threadIdx.x % 4 * 2);
#pragma unroll
            for (u32 at = 0; at < 4; at++) {
                sums[first + tile][at] += terms[at % 2];
            }
        }
    }
}

