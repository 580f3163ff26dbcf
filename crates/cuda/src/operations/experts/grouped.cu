template <typename Function> DEVICE void join(float (&sums)[TOKENS / 8][4], Function function) {
#pragma unroll
    for (u32 at = 0; at < TOKENS / 4; at++) {
        sums[at / 2][at % 2] = function(sums[at / 2][at % 2], sums[at / 2][at % 2 + 2]);
    }
}

// Joins each gate to its up, in the gate's place, closely enough for a result that is then rounded to BF16.
DEVICE void activate(const Activation &activation, float (&sums)[TOKENS / 8][4]) {
    const auto logistic = [](float x) { return quick_inverse(1.0f + quick_exp2(-1.44269504f * x)); };
    if (activation.kind == Activation::Situ) {
        const float caps = activation.gate_cap * activation.up_cap;
        const float gate_factor = quick_inverse(activation.gate_cap), up_factor = quick_inverse(activation.up_cap);
        join(sums, [&](float gate, float up) {
            return caps * quick_tanh(gate * gate_factor) * logistic(gate) * quick_tanh(up * up_factor);
        });
    } else {
        const float bend = activation.kind == Activation::Silu ? 0.0f : 0.071354814f;
        const float slope = activation.kind == Activation::Silu ? 1.0f : 1.5957692f;
        join(sums, [&](float gate, float up) { return gate * logistic(gate * fmaf(gate * bend, gate, slope)) * up; });
    }
}

// The blocks go through the tiles of the held experts, and for each through its rows. The `GATED` half fills `inner`,
// whose rows are in the sorted order, and the other half reads it. That one finds its tile while the first still runs.
EAGER_KERNEL(experts_grouped, 1) {
    if (GATED) {
        await_previous();
    }
    release_next();
    constexpr u32 ROWS = GATED ? RUN : 2 * RUN;
    const u32 rows = arguments.weights.rows, row_tiles = (rows + ROWS - 1) / ROWS;
    const u32 first_tile = arguments.tile_starts[arguments.first];
    const u32 items =
        (arguments.tile_starts[arguments.first + arguments.weights.count] - first_tile) * PARTS * row_tiles;
    for (u32 item = blockIdx.x; item < items; item += gridDim.x) {
        // A sorted tile is shared evenly between `PARTS` of this kernel's.
        const uint4 tile = arguments.tiles[first_tile + item / row_tiles / PARTS];
        const u32 part = item / row_tiles % PARTS, skipped = tile.z * part / PARTS;
        const u32 count = tile.z * (part + 1) / PARTS - skipped;
        const u32 expert = tile.x - arguments.first, place = tile.y + skipped, first_row = item % row_tiles * ROWS;
        if (count == 0) {
            continue;
        }
        const u32 *pairs = arguments.pairs + place;
        // The pairs wait behind the stages, so that nothing need be fetched between the last product and the stores.
        u32 *destinations = shared<u32>() + 4 * STAGES * STAGE_PIECES;
        if (!GATED && threadIdx.x < TOKENS) {
            destinations[threadIdx.x] = pairs[min(threadIdx.x, count - 1)];
        }
        float sums[TOKENS / 8][4];
        multiply_tile<1>(sums, {arguments.weights[expert], first_row},
                         {arguments.second[expert], first_row + ROWS - RUN}, GATED ? arguments.input : arguments.inner,
                         count, [&](u32 token) { return GATED ? pairs[token] / arguments.chosen : place + token; });

        // Both widths are whole steps, so a run lies within the rows or beyond them.
        const u32 row = first_row + threadIdx.x / 4, own = threadIdx.x % 4 * 2;
        if (GATED && threadIdx.x < TEAM_THREADS) {
            activate(arguments.activation, sums);
            u16 *inner = arguments.inner + u64(place + own) * rows + place_of_column(row);
#pragma unroll
            for (u32 at = 0; at < TOKENS / 4; at++) {
                if (at / 2 * 8 + at % 2 + own < count) {
                    inner[u64(at / 2 * 8 + at % 2) * rows] = pack_bf16(sums[at / 2][at % 2], 0.0f);
                }
            }
        } else if (threadIdx.x < TEAM_THREADS) {
#pragma unroll
            for (u32 at = 0; at < TOKENS / 4; at++) {
                const u32 token = at / 2 * 8 + at % 2 + own;
                float *output = arguments.output + u64(destinations[token]) * rows + row;
                if (token < count) {
                    output[0] = sums[at / 2][at % 2];
                }
                if (token < count && first_row + RUN < rows) {
                    output[RUN] = sums[at / 2][at % 2 + 2];
                }
            }
        }
        __syncthreads();
    }
    await_previous();
}
