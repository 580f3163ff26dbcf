// What a lane knows of a token's choices: the expert at one place among them, unless that place is past their end.
struct Choice {
    u32 place, expert;
};

// `Route` for up to 32 experts, with the reference's bits. Each lane finds the place of its own expert.
DEVICE Choice route(const Arguments &arguments, bool writes) {
    const u32 lane = threadIdx.x % WARP, chosen = arguments.chosen;
    const bool is_real = lane < arguments.routed;
    const volatile float *logits = arguments.logits + blockIdx.z * arguments.routed, *biases = arguments.bias;
    const float logit = is_real ? logits[lane] : LOWEST, bias = is_real && biases ? biases[lane] : 0.0f;
    float probability;
    if (arguments.is_softmax) {
        const float share = exact_exp(logit - largest_of_lanes(fmaxf(logit, LOWEST)));
        probability = share / sum_lanes(is_real ? share : 0.0f);
    } else {
        probability = sigmoid(logit);
    }
    const float rank = is_real ? fmaxf(probability + bias, LOWEST) : LOWEST;
    u32 place = 0;
#pragma unroll
    for (u32 other = 0; other < WARP; ++other) {
        const float rival = __shfl_sync(ALL_LANES, rank, other);
        place += other < lane ? rival >= rank : rival > rank;
    }
    if (writes) {
        float total = 0.0f;
        for (u32 earlier = 0; earlier < chosen; ++earlier) {
            total += __shfl_sync(ALL_LANES, probability, __ffs(__ballot_sync(ALL_LANES, place == earlier)) - 1);
        }
        const float divisor = arguments.renormalises ? total + 1e-20f : 1.0f;
        if (place < chosen) {
            arguments.choices[blockIdx.z * chosen + place] = lane;
            arguments.shares[blockIdx.z * chosen + place] = probability / divisor * arguments.scale;
        }
    }
    return {place, lane};
}

// The chosen experts' gate and up matrices if `GATED`, and otherwise their down matrices. The blocks along y take the
// choices that the stacks hold, and those along z a token. Given `logits`, every warp makes the choices for itself.
EAGER_KERNEL(project_experts, 1) {
    constexpr Format KIND = decltype(arguments.weights)::FORMAT;
    constexpr u32 ROWS = Layout<KIND>::ROWS, BUNDLE = GATED ? 2 : 1;
    const u32 rows = arguments.weights.rows, columns = arguments.weights.columns, lane = threadIdx.x % WARP;

    // The down matrices start only after the gates have waited, so for them the choices and logits are already final.
    if constexpr (GATED) {
        await_previous();
    }
    Choice own = {lane, 0};
    if (arguments.logits) {
        own = route(arguments, GATED && blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x >= THREADS - WARP);
    } else if (lane < arguments.chosen) {
        own.expert = const_cast<const volatile u32 *>(arguments.choices)[blockIdx.z * arguments.chosen + lane];
    }
    const bool is_held = own.place < arguments.chosen && own.expert - arguments.first < arguments.weights.count;
    const u32 held_before = __popc(__ballot_sync(ALL_LANES, is_held) & ((1u << lane) - 1));
    const u32 owner = __ffs(__ballot_sync(ALL_LANES, is_held && held_before == blockIdx.y));
    if (owner == 0) {
        await_previous();
        return;
    }
    const u32 expert = __shfl_sync(ALL_LANES, own.expert, owner - 1) - arguments.first;
    const u64 pair = blockIdx.z * arguments.chosen + __shfl_sync(ALL_LANES, own.place, owner - 1);

    const auto locate = [&](u32 tile) {
        return Tile<KIND>{(tile % BUNDLE == 0 ? arguments.weights : arguments.partner)[expert], tile / BUNDLE};
    };
    const auto product = make_product<KIND>(locate, columns, arguments.bundles, BUNDLE);
    product.fetch_ahead();
    await_previous();
    product.stage(arguments.input + (GATED ? blockIdx.z : pair) * columns, 0, 1);
    product.accumulate();
    product.for_each_row(BUNDLE, 1, [&](u32 tile, u32 row, u32) {
        const u32 output = (product.first_tile + tile) / BUNDLE * ROWS + row;
        if (output < rows) {
            const float sum = product.sum(tile, row, 0);
            arguments.output[pair * rows + output] =
                GATED ? arguments.activation(sum, product.sum(tile + 1, row, 0)) : sum;
        }
    });
}
