// Products on Hopper, of BF16 or 8-bit values. A block stays on its multiprocessor and takes one tile after another.
// A `Form` is made before the sums are, so that what it loads for its rows has come by then.

static_assert(TILE_ROWS == 64 * CONSUMERS && 8 * TILES == 2 * PANEL_ROWS);
constexpr bool IS_SCALED = IS_INT8 || IS_FP8;
constexpr u32 INPUT_BYTES = TILE_ROWS * BOX_ROW_BYTES, PANEL_BYTES = PANEL_ROWS * BOX_ROW_BYTES;

using ProductRing = Ring<STAGES, INPUT_BYTES + 2 * PANEL_BYTES, CLUSTER>;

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
        const TensorMap &own_map = arguments.maps[own.matrix], &other_map = arguments.maps[other.matrix];
        const u32 own_row = tile.first_row + rank * HALF_ROWS, other_row = own_row ^ HALF_ROWS;
        // The maps count pairs of bytes.
#pragma unroll 1
        for (u32 column = 0; column < arguments.columns / 2; column += BOX_COLUMNS, count++) {
            ring.claim(count);
            if (tile.is_stacked) {
                ring.fill<CLUSTER>(count, INPUT_BYTES + rank * PANEL_BYTES, own_map, column, 0, own.first);
                ring.fill<1>(count, rank * HALF_BYTES, arguments.input, column, 0, own_row);
                ring.fill<1>(count, (1 - rank) * HALF_BYTES, arguments.input, column, 0, other_row);
            } else {
                ring.fill<CLUSTER>(count, rank * HALF_BYTES, arguments.input, column, 0, own_row);
                ring.fill<1>(count, INPUT_BYTES + rank * PANEL_BYTES, own_map, column, 0, own.first);
                ring.fill<1>(count, INPUT_BYTES + (1 - rank) * PANEL_BYTES, other_map, column, 0, other.first);
            }
        }
    }
}

// Multiplies the next stages, which hold so many `bytes` of each row.
template <typename T> DEVICE void multiply_span(Layer<T> &sums, ProductRing ring, u32 &count, u32 consumer, u32 bytes) {
#pragma unroll 1
    for (u32 done = 0; done < bytes; done += BOX_ROW_BYTES, count++) {
        const Descriptor left(ring.tile(count) + 64 * consumer * BOX_ROW_BYTES);
        const Descriptor right(ring.tile(count) + INPUT_BYTES);
        ring.await(count);
        open_products();
#pragma unroll
        for (u32 step = 0; step < BOX_ROW_BYTES; step += 32) {
            if constexpr (IS_INT8) {
                start_int8_product(sums, left.at(step), right.at(step), step > 0 || done > 0);
            } else if constexpr (IS_FP8) {
                start_fp8_product(sums, left.at(step), right.at(step), step > 0 || done > 0);
            } else {
                start_product(sums, left.at(step), right.at(step), step > 0 || done > 0);
            }
        }
        commit_products();
        await_products<1>();
        if (done > 0) {
            ring.release(count - 1);
        }
    }
    await_products<0>();
    pin(sums);
    ring.release(count - 1);
}

template <typename Form> DEVICE void consume(const Arguments &arguments, ProductRing ring, u32 warp) {
    // Each warp has its own, and so waits for no other.
    float *const weight_scales =
        reinterpret_cast<float *>(shared<u8>() + ring.TILE_BYTES + ring.BARRIER_BYTES) + warp * 2 * PANEL_ROWS;
    u32 count = 0;
    for (u32 index = blockIdx.x / CLUSTER; index < arguments.tile_pairs; index += gridDim.x / CLUSTER) {
        const Tile tile(arguments, index);
        const u32 row = tile.first_row + 16 * warp + threadIdx.x % WARP / 4;
        const Form form(arguments, row);
        if constexpr (IS_SCALED) {
            __syncwarp();
            start_copy_of_scales<Form>(arguments, tile.column, weight_scales);
            commit_copies();
            Sums sums = {};
            u32 left = arguments.columns, span = 0;
            do {
                const float upper = input_scale(arguments, row, span), lower = input_scale(arguments, row + 8, span);
                const u32 bytes = HAS_SPANS ? min(arguments.span, left) : left;
                // Left undefined, they would count as alive from one tile to the next, and fill the registers.
                SpanSums span_sums = {};
                multiply_span(span_sums, ring, count, warp / 4, bytes);
                add_span(sums, span_sums, upper, lower);
                left -= bytes, span++;
            } while (HAS_SPANS && left > 0);
            await_copies<0>();
            __syncwarp();
            scale_outputs(sums, [&](u32 tile) { return weight_scales + 8 * tile; });
            form.finish(arguments, sums, tile.column);
        } else {
            Sums sums;
            multiply_span(sums, ring, count, warp / 4, arguments.columns);
            form.finish(arguments, sums, tile.column);
        }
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

#define PRODUCT_KERNEL(entry, Form)      \
    CLUSTER_KERNEL(entry) {              \
        multiply_tiles<Form>(arguments); \
    }

