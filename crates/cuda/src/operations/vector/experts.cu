// The chosen experts' gate and up matrices if `GATED`, and otherwise their down matrices. The blocks along y take the
// choices that the stacks hold, in order, and those along z a token.
PRODUCT_KERNEL(project_experts) {
    constexpr Format KIND = decltype(arguments.weights)::FORMAT;
    constexpr u32 ROWS = Layout<KIND>::ROWS, BUNDLE = GATED ? 2 : 1;
    const u32 rows = arguments.weights.rows, columns = arguments.weights.columns, lane = threadIdx.x % WARP;

    // The down matrices start only after the gates have waited, so for them the choices are already final.
    if constexpr (GATED) {
        await_previous();
    }
    const volatile u32 *choices = arguments.choices + blockIdx.z * arguments.chosen;
    const u32 offered = lane < arguments.chosen ? choices[lane] - arguments.first : arguments.weights.count;
    const bool is_held = offered < arguments.weights.count;
    const u32 held_before = __popc(__ballot_sync(ALL_LANES, is_held) & ((1u << lane) - 1));
    const u32 owners = __ballot_sync(ALL_LANES, is_held && held_before == blockIdx.y);
    if (owners == 0) {
        await_previous();
        return;
    }
    const u32 choice = __ffs(owners) - 1, expert = __shfl_sync(ALL_LANES, offered, choice);
    const u64 pair = blockIdx.z * arguments.chosen + choice;

    const auto locate = [&](u32 tile) {
        return Tile<KIND>{(tile % BUNDLE == 0 ? arguments.weights : arguments.partner)[expert], tile / BUNDLE};
    };
    const auto product = make_product<KIND>(locate, columns, arguments.bundles, BUNDLE);
    product.fetch_ahead();
    await_previous();
    product.stage(arguments.input + (GATED ? blockIdx.z : pair) * columns, 0, 1);
    product.accumulate();
    product.for_each_row(BUNDLE, 1, [&](u32 tile, u32 row, u32) {
        const u32 own = (product.first_tile + tile) / BUNDLE * ROWS + row;
        if (own < rows) {
            const float sum = product.sum(tile, row, 0);
            arguments.output[pair * rows + own] = GATED ? arguments.activation(sum, product.sum(tile + 1, row, 0)) : sum;
        }
    });
}
