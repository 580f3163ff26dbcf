// MLA for a few rows on a long context, on tensor cores. The blocks along x split the context, those along y take
// `HEADS` heads, and those along z a row. Every number enters a product as two in BF16, which keeps 16 of its bits.
// If it `IS_LISTED`, a row's context is its list of the cache's positions.
//
// A warp owns a slice of the channels, in steps of 16: `VALUE_STEPS` of the value's, and perhaps one of the rest. It
// reads only those, straight into fragments, and adds its share of every score to the others' in shared memory. Lane
// `4g + t` holds channels `4t` to `4t + 3` of a step, which the fragments take for `2t, 2t + 1, 2t + 8, 2t + 9`.

constexpr u32 WARPS = THREADS / WARP, HEADS = 32, POSITIONS = 16;
constexpr u32 VALUE_STEPS = VALUE_WIDTH / 16 / WARPS, STEPS = VALUE_STEPS + 1;

struct Exchange {
    // Each warp's part of the scores, and the shares in their two parts. The padding spreads rows over the banks.
    float scores[WARPS][HEADS][POSITIONS + 8];
    alignas(16) u32 shares[2][HEADS][POSITIONS / 2 + 4];
    float fadings[HEADS];
};

// Four channels as two pairs, rounded and the rest.
struct Split {
    u32 rounded[2], rest[2];

    static DEVICE Split of(Values<4> values) {
        Split split;
        split_pair(values[0], values[1], split.rounded[0], split.rest[0]);
        split_pair(values[2], values[3], split.rounded[1], split.rest[1]);
        return split;
    }
};

// sums += left · right, less the product of the two rests.
DEVICE void multiply_split(float (&sums)[4], const u32 (&left)[2][4], Split right) {
    multiply_bf16(sums, left[1], right.rounded[0], right.rounded[1]);
    multiply_bf16(sums, left[0], right.rest[0], right.rest[1]);
    multiply_bf16(sums, left[0], right.rounded[0], right.rounded[1]);
}

KERNEL(attend_latent_split) {
    __shared__ Exchange exchange;
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = blockIdx.z;
    const u32 seen = arguments.positions - (arguments.causal ? gridDim.z - 1 - row : 0);
    const u32 start = blockIdx.x * arguments.span, end = min(seen, start + arguments.span);
    const u64 first_head = (u64(row) * gridDim.y + blockIdx.y) * HEADS;
    const auto channel_of = [&](u32 step) {
        return (step < VALUE_STEPS ? 16 * (warp * VALUE_STEPS + step) : VALUE_WIDTH + 16 * warp) + lane % 4 * 4;
    };
    const auto has = [&](u32 step) { return step < VALUE_STEPS || VALUE_WIDTH + 16 * warp < KEY_WIDTH; };

    // The list is read a turn ahead of the keys, which would otherwise wait for it.
    u32 listed[2];
    const auto look_up = [&](u32 first) {
#pragma unroll
        for (u32 half = 0; half < 2 && IS_LISTED; ++half) {
            listed[half] = arguments.lists[u64(row) * seen + min(first + 8 * half + lane / 4, seen - 1)];
        }
    };
    look_up(start);

    // `[halves of the positions, steps]`
    Values<4> loaded[2][STEPS];
    const auto load = [&](u32 first) {
#pragma unroll
        for (u32 at = 0; at < 2 * STEPS; ++at) {
            const u32 half = at / STEPS, step = at % STEPS, position = first + 8 * half + lane / 4;
            const u64 entry = IS_LISTED ? min(listed[half], arguments.last) : position;
            const float *key = arguments.keys + entry * KEY_WIDTH + channel_of(step);
            loaded[half][step] = position < end && has(step) ? Values<4>::at(key) : Values<4>{};
        }
        look_up(first + POSITIONS);
    };
    load(start);

    // `[halves of the heads, steps, rounded and rest]`
    u32 query[2][STEPS][2][4];
#pragma unroll
    for (u32 at = 0; at < 4 * STEPS; ++at) {
        const u32 eighth = at / STEPS, step = at % STEPS;
        const float *source = arguments.query + (first_head + 8 * eighth + lane / 4) * KEY_WIDTH + channel_of(step);
        const Split split = Split::of(has(step) ? Values<4>::at(source) : Values<4>{});
        u32(&fragments)[2][4] = query[eighth / 2][step];
        fragments[0][eighth % 2] = split.rounded[0], fragments[0][2 + eighth % 2] = split.rounded[1];
        fragments[1][eighth % 2] = split.rest[0], fragments[1][2 + eighth % 2] = split.rest[1];
    }

    // In the softmax, eight threads take a head, and each two positions.
    const u32 head = threadIdx.x / 8, pair = threadIdx.x % 8;
    float largest = LOWEST, total = 0.0f, mixed[2][VALUE_STEPS][2][4] = {};
    for (u32 first = start; first < end; first += POSITIONS) {
        Split keys[2][STEPS];
#pragma unroll
        for (u32 at = 0; at < 2 * STEPS; ++at) {
            keys[at / STEPS][at % STEPS] = Split::of(loaded[at / STEPS][at % STEPS]);
        }
        float scores[4][4] = {};
#pragma unroll
        for (u32 at = 0; at < 4 * STEPS; ++at) {
            if (has(at / 4)) {
                multiply_split(scores[at % 4], query[at % 4 / 2][at / 4], keys[at % 2][at / 4]);
            }
        }
#pragma unroll
        for (u32 at = 0; at < 8; ++at) {
            const u32 tile = at / 2, own = 16 * (tile / 2) + 8 * (at % 2) + lane / 4;
            const Values<2> two = {scores[tile][at % 2 * 2], scores[tile][at % 2 * 2 + 1]};
            two.store(&exchange.scores[warp][own][8 * (tile % 2) + lane % 4 * 2]);
        }
        load(first + POSITIONS);
        __syncthreads();

        Values<2> score = {};
#pragma unroll
        for (u32 other = 0; other < WARPS; ++other) {
            const Values<2> part = Values<2>::at(&exchange.scores[other][head][2 * pair]);
            score = {score[0] + part[0], score[1] + part[1]};
        }
        const u32 position = first + 2 * pair;
        score = Values<2>::of([&](u32 at) { return position + at < end ? score[at] * arguments.scale : UNSEEN; });
        float highest = fmaxf(largest, fmaxf(score[0], score[1]));
#pragma unroll
        for (u32 bit = 4; bit > 0; bit /= 2) {
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, bit));
        }
        const float low = quick_exp2(score[0] - highest), high = quick_exp2(score[1] - highest);
        const float fading = quick_exp2(largest - highest);
        largest = highest, total = fmaf(total, fading, low + high);
        split_pair(low, high, exchange.shares[0][head][pair], exchange.shares[1][head][pair]);
        if (pair == 0) {
            exchange.fadings[head] = fading;
        }
        __syncthreads();

        u32 shares[2][2][4];
        float fadings[4];
#pragma unroll
        for (u32 at = 0; at < 4; ++at) {
            load_matrices(shares[at / 2][at % 2], &exchange.shares[at % 2][at / 2 * 16 + lane % 16][lane / 16 * 4]);
            fadings[at] = exchange.fadings[8 * at + lane / 4];
        }
#pragma unroll
        for (u32 at = 0; at < 2 * VALUE_STEPS; ++at) {
            const Split early = keys[0][at / 2], late = keys[1][at / 2];
            const Split values = {{transposed(early.rounded[at % 2]), transposed(late.rounded[at % 2])},
                                  {transposed(early.rest[at % 2]), transposed(late.rest[at % 2])}};
#pragma unroll
            for (u32 half = 0; half < 2; ++half) {
                // Tensor cores cut their sums off, which would add up over a long context.
                float fresh[4] = {}, (&sums)[4] = mixed[half][at / 2][at % 2];
                multiply_split(fresh, shares[half], values);
#pragma unroll
                for (u32 index = 0; index < 4; ++index) {
                    sums[index] = fmaf(sums[index], fadings[2 * half + index / 2], fresh[index]);
                }
            }
        }
    }

    const auto part_of = [&](u32 head) {
        return arguments.parts + ((first_head + head) * gridDim.x + blockIdx.x) * (VALUE_WIDTH + PART_TAIL);
    };
#pragma unroll
    for (u32 at = 0; at < 4 * VALUE_STEPS; ++at) {
        const u32 eighth = at / VALUE_STEPS, step = at % VALUE_STEPS;
        const auto sum = [&](u32 index) { return mixed[eighth / 2][step][index / 2][eighth % 2 * 2 + index % 2]; };
        Values<4>::of(sum).store(part_of(8 * eighth + lane / 4) + channel_of(step));
    }
#pragma unroll
    for (u32 bit = 4; bit > 0; bit /= 2) {
        total += __shfl_xor_sync(ALL_LANES, total, bit);
    }
    if (pair == 0) {
        Values<2>{largest, total}.store(part_of(head) + VALUE_WIDTH);
    }
}
