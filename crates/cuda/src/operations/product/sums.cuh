// A product whose sums never leave the registers. A block takes `TILE_ROWS` rows by two panels of `PANEL_ROWS` outputs,
// which may come from different matrices. A warp takes layers of 16 rows by `TILES` tiles of eight outputs.
//
// A `Form` says where the panels come from, and what becomes of the sums of a lane's two rows, which lie eight apart:
//
//     Form(arguments, row)
//     static Panel panel(arguments, column, side)      for a column of blocks
//     void finish(arguments, sums, column)             for a column of warps
//     static constexpr bool PAIRS_PANELS               whether a warp needs the same outputs of both panels

template <typename T> using Layer = T[TILES][4];
using Sums = Layer<float>;

template <bool IS_WHOLE> struct SumOf { using Type = float; };
template <> struct SumOf<true> { using Type = int; };
// What the tensor cores give for a span.
using SpanSums = Layer<SumOf<IS_INT8>::Type>;

// Rows of one of `arguments.matrices`.
struct Panel {
    u32 matrix, first;
};

// The scale of a span of a row. Rows beyond the last have its scales, and all spans in E4M3 share one.
DEVICE float input_scale(const Arguments &arguments, u32 row, u32 span) {
    return arguments.input_scales[u64(min(row, arguments.rows - 1)) * arguments.scale_stride + (IS_FP8 ? 0 : span)];
}

// Starts bringing the scales of a tile's weights to shared memory. It is for one whole warp.
template <typename Form> DEVICE void start_copy_of_scales(const Arguments &arguments, u32 column, float *target) {
    static_assert(PANEL_ROWS <= 4 * WARP);
    const u32 own = threadIdx.x % WARP * 4;
#pragma unroll
    for (u32 side = 0; side < 2; side++) {
        const Panel panel = Form::panel(arguments, column, side);
        const auto &matrix = arguments.matrices[panel.matrix];
        if (own < PANEL_ROWS) {
            const u32 first = panel.first + own;
            start_copy(target + side * PANEL_ROWS + own, matrix.scales + first, first < matrix.rows);
        }
    }
}

// This and the next are `QuantisedLinear`'s arithmetic, operation for operation.
DEVICE void add_span(Sums &sums, const SpanSums &span, float upper_scale, float lower_scale) {
#pragma unroll
    for (u32 at = 0; at < 4 * TILES; at++) {
        float &sum = sums[at / 4][at % 4];
        const float term = float(span[at / 4][at % 4]), scale = at % 4 < 2 ? upper_scale : lower_scale;
        sum = HAS_SPANS ? sum + term * scale : fmaf(term, scale, 0.0f);
    }
}

// `scales(tile)` is where those of a tile's outputs are.
template <typename Scales> DEVICE void scale_outputs(Sums &sums, Scales scales) {
#pragma unroll
    for (u32 tile = 0; tile < TILES; tile++) {
        const auto factors = Values<2>::at(scales(tile) + threadIdx.x % 4 * 2);
#pragma unroll
        for (u32 at = 0; at < 4; at++) {
            sums[tile][at] *= factors[at % 2];
        }
    }
}

// Adds the `count` values of a bias, if there is one, to `COUNT` tiles of the sums from `first` on.
template <u32 COUNT> DEVICE void add_bias_to_tiles(Sums &sums, u32 first, const float *bias, u32 start, u32 count) {
    if (bias) {
#pragma unroll
        for (u32 tile = 0; tile < COUNT; tile++) {
            const auto terms = Values<2>::at(bias + min(start + 8 * tile, count - 8) + threadIdx.x % 4 * 2);
#pragma unroll
            for (u32 at = 0; at < 4; at++) {
                sums[first + tile][at] += terms[at % 2];
            }
        }
    }
}

