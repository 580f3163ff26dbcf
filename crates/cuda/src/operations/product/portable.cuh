// Products of 8-bit values on every card's tensor cores. `STAGES` slices of `DEPTH` columns are in shared memory or on
// their way there, and the fragments of each step are loaded during the step before.

constexpr u32 WARPS_ACROSS = 2 * PANEL_ROWS / (8 * TILES), LAYERS = TILE_ROWS / 16 / (THREADS / WARP / WARPS_ACROSS);
constexpr u32 STEPS = DEPTH / 32, STAGE_BYTES = (TILE_ROWS + 2 * PANEL_ROWS) * DEPTH;

// Where a row's piece of 16 bytes lies in a stage, so that those of eight neighbouring rows fall into different banks.
DEVICE u32 swizzled(u32 row, u32 piece) {
    return row * DEPTH + 16 * (piece ^ row / (128 / DEPTH) % (DEPTH / 16));
}

// A thread's part in filling the stages: one piece of some rows of the input and of each panel.
struct Filler {
    static constexpr u32 AT_ONCE = THREADS / (DEPTH / 16);
    static_assert(TILE_ROWS % AT_ONCE == 0 && PANEL_ROWS % AT_ONCE == 0);
    // For the input and the two panels: the next piece of the thread's first row, and the rows from there on.
    const u8 *sources[3];
    int rows_left[3];
    int columns_left;
    u32 target;

    DEVICE Filler(const Arguments &arguments, u32 first_row, Panel left, Panel right) {
        const u32 row = threadIdx.x / (DEPTH / 16), piece = threadIdx.x % (DEPTH / 16);
        const auto aim = [&](u32 part, const u8 *codes, u32 stride, u32 first, u32 rows) {
            sources[part] = codes + u64(first + row) * stride + 16 * piece;
            rows_left[part] = int(rows - first - row);
        };
        aim(0, arguments.input, arguments.input_stride, first_row, arguments.rows);
        const auto &matrices = arguments.matrices;
        aim(1, matrices[left.matrix].codes, arguments.columns, left.first, matrices[left.matrix].rows);
        aim(2, matrices[right.matrix].codes, arguments.columns, right.first, matrices[right.matrix].rows);
        columns_left = int(arguments.columns - 16 * piece);
        target = swizzled(row, piece);
    }

    // Starts the copies of the next slice, as one group. What lies outside the matrices becomes zeros.
    DEVICE void start(const Arguments &arguments, u8 *stage) {
#pragma unroll
        for (u32 part = 0; part < 3; part++) {
            const u32 stride = part == 0 ? arguments.input_stride : arguments.columns;
            u8 *const first = stage + target + (part == 0 ? 0 : TILE_ROWS + (part - 1) * PANEL_ROWS) * DEPTH;
#pragma unroll
            for (u32 row = 0; row < (part == 0 ? TILE_ROWS : PANEL_ROWS); row += AT_ONCE) {
                const bool is_real = columns_left > 0 && int(row) < rows_left[part];
                start_copy(first + row * DEPTH, sources[part] + u64(row) * stride, is_real);
            }
            sources[part] += DEPTH;
        }
        commit_copies();
        columns_left -= DEPTH;
    }
};

// The row among the two panels at which one of a warp's tiles starts.
template <typename Form> DEVICE u32 place_of_tile(u32 warp_column, u32 tile) {
    constexpr u32 RUN = Form::PAIRS_PANELS ? TILES / 2 : TILES;
    return tile / RUN * PANEL_ROWS + 8 * (warp_column * RUN + tile % RUN);
}

// A warp's operands for 32 columns.
struct Fragments {
    u32 left[LAYERS][4], right[TILES / 2][4];

    template <typename Form> DEVICE void load(const u8 *stage, u32 warp_row, u32 warp_column, u32 step) {
        const u32 lane = threadIdx.x % WARP;
        const u8 *input = stage + (swizzled(warp_row + lane % 16, lane / 16) ^ 32 * step);
        const u32 first = TILE_ROWS + place_of_tile<Form>(warp_column, 0);
        const u8 *weights = stage + (swizzled(first + lane / 16 * 8 + lane % 8, lane / 8 % 2) ^ 32 * step);
#pragma unroll
        for (u32 layer = 0; layer < LAYERS; layer++) {
            load_matrices(left[layer], input + 16 * layer * DEPTH);
        }
#pragma unroll
        for (u32 pair = 0; pair < TILES / 2; pair++) {
            load_matrices(right[pair], weights + place_of_tile<Form>(0, 2 * pair) * DEPTH);
        }
    }

    template <typename T> DEVICE void multiply(Layer<T> (&sums)[LAYERS]) const {
#pragma unroll
        for (u32 at = 0; at < LAYERS * TILES; at++) {
            // Back and forth, so that each product shares an operand with the one before.
            const u32 layer = at / TILES, tile = layer % 2 == 0 ? at % TILES : TILES - 1 - at % TILES;
            const u32 low = right[tile / 2][tile % 2 * 2], high = right[tile / 2][tile % 2 * 2 + 1];
            if constexpr (IS_INT8) {
                multiply_int8(sums[layer][tile], left[layer], low, high);
            } else {
                multiply_fp8(sums[layer][tile], left[layer], low, high);
            }
        }
    }
};

template <typename Form> DEVICE void multiply_tile(const Arguments &arguments) {
    // Blocks go down a band of rows, which the cache holds, before they move on.
    constexpr u32 BAND = 2048 / TILE_ROWS;
    const u32 above = blockIdx.x / (BAND * arguments.across) * BAND, place = blockIdx.x - above * arguments.across;
    const u32 height = min(BAND, (arguments.rows + TILE_ROWS - 1) / TILE_ROWS - above);
    const u32 first_row = (above + place % height) * TILE_ROWS, column = place / height;
    const u32 warp = threadIdx.x / WARP, warp_row = warp / WARPS_ACROSS * 16 * LAYERS;
    const u32 warp_column = warp % WARPS_ACROSS, own_row = warp_row + threadIdx.x % WARP / 4;

    u8 *const stages = shared<u8>();
    float *const weight_scales = reinterpret_cast<float *>(stages + STAGES * STAGE_BYTES);
    float *const input_scales = weight_scales + 2 * PANEL_ROWS;
    if (warp == 0) {
        start_copy_of_scales<Form>(arguments, column, weight_scales);
    }
    Filler filler(arguments, first_row, Form::panel(arguments, column, 0), Form::panel(arguments, column, 1));
#pragma unroll
    for (u32 stage = 0; stage < STAGES; stage++) {
        filler.start(arguments, stages + stage * STAGE_BYTES);
    }
    await_copies<STAGES - 1>();
    __syncthreads();
    Fragments fragments[2];
    fragments[0].load<Form>(stages, warp_row, warp_column, 0);

    Sums sums[LAYERS] = {};
    u32 read = 0, done = 0, span = 0;
    do {
        const float scale = input_scale(arguments, first_row + threadIdx.x % TILE_ROWS, span++);
        const u32 end = HAS_SPANS ? min(done + arguments.span, arguments.columns) : arguments.columns;
        SpanSums span_sums[LAYERS] = {};
#pragma unroll 1
        for (; done < end; done += DEPTH) {
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                const u32 next = (step + 1) % STEPS;
                u8 *const emptied = stages + read;
                if (next == 0) {
                    await_copies<STAGES - 2>();
                    __syncthreads();
                    read = read == (STAGES - 1) * STAGE_BYTES ? 0 : read + STAGE_BYTES;
                }
                fragments[next % 2].load<Form>(stages + read, warp_row, warp_column, next);
                if (next == 0) {
                    filler.start(arguments, emptied);
                }
                fragments[step % 2].multiply(span_sums);
            }
        }
        static_assert(TILE_ROWS <= THREADS);
        if (threadIdx.x < TILE_ROWS) {
            input_scales[threadIdx.x] = scale;
        }
        __syncthreads();
#pragma unroll
        for (u32 layer = 0; layer < LAYERS; layer++) {
            const float *scales = input_scales + own_row + 16 * layer;
            add_span(sums[layer], span_sums[layer], scales[0], scales[8]);
        }
    } while (HAS_SPANS && done < arguments.columns);
    await_copies<0>();

#pragma unroll
    for (u32 layer = 0; layer < LAYERS; layer++) {
        const Form form(arguments, first_row + own_row + 16 * layer);
        scale_outputs(sums[layer], [&](u32 tile) { return weight_scales + place_of_tile<Form>(warp_column, tile); });
        form.finish(arguments, sums[layer], column * WARPS_ACROSS + warp_column);
    }
}

#define PRODUCT_KERNEL(entry, Form)     \
    BOUNDED_KERNEL(entry, BLOCKS) {     \
        multiply_tile<Form>(arguments); \
    }

