// Attention for a few rows, with the context split between the blocks along x. Those along z take a row.
//
// A team of `LANES` lanes spreads a position's channels over its lanes, and keeps a running softmax for `HEADS` heads
// that share a key. A block has `sharers` such bundles of heads, whose teams read the same positions at the same time.
// Scores are in powers of two. If `IS_LATENT`, a value is the start of its key.

constexpr u32 TEAMS = THREADS / LANES;

EAGER_KERNEL(attend_split, 1) {
    const u32 lane = threadIdx.x % LANES, team = threadIdx.x / LANES, row = blockIdx.z;
    const u32 sharers = arguments.sharers, walkers = TEAMS / sharers, walker = team / sharers;
    const u32 key_width = arguments.key_width, value_width = arguments.value_width;
    const u32 first_head = (blockIdx.y * sharers + team % sharers) * HEADS, key_head = first_head / arguments.group;
    const u32 seen = arguments.positions - (arguments.causal ? gridDim.z - 1 - row : 0);
    const u32 start = blockIdx.x * arguments.span, end = min(seen, start + arguments.span);
    const float *keys = arguments.keys + key_head * key_width + 4 * lane;
    const float *values = arguments.values + key_head * arguments.value_stride + 4 * lane;
    const auto has = [&](u32 quad, u32 width) { return 4 * (quad * LANES + lane) < width; };

    const auto fetch_ahead = [&](u32 first) {
#pragma unroll
        for (u32 index = 0; index < AT_ONCE; ++index) {
            const u32 position = first + index * walkers + walker;
#pragma unroll
            for (u32 quad = 0; quad < KEY_QUADS; ++quad) {
                if (position < end && has(quad, key_width)) {
                    prefetch(keys + u64(position) * arguments.keys_width + 4 * LANES * quad);
                }
                if (!IS_LATENT && position < end && has(quad, value_width)) {
                    prefetch(values + u64(position) * arguments.values_width + 4 * LANES * quad);
                }
            }
        }
    };
    release_next();
    fetch_ahead(start);
    fetch_ahead(start + AT_ONCE * walkers);
    await_previous();

    Values<4> query[HEADS][KEY_QUADS] = {}, mixed[HEADS][VALUE_QUADS] = {};
    float largest[HEADS], total[HEADS] = {};
#pragma unroll
    for (u32 head = 0; head < HEADS; ++head) {
        largest[head] = LOWEST;
#pragma unroll
        for (u32 quad = 0; quad < KEY_QUADS; ++quad) {
            if (has(quad, key_width)) {
                const u64 own = u64(row) * arguments.heads + first_head + head;
                query[head][quad] = Values<4>::at(arguments.query + own * key_width + 4 * (quad * LANES + lane));
            }
        }
    }

    for (u32 first = start; first < end; first += AT_ONCE * walkers) {
        Values<4> key[AT_ONCE][KEY_QUADS] = {}, value[AT_ONCE][VALUE_QUADS] = {};
#pragma unroll
        for (u32 index = 0; index < AT_ONCE; ++index) {
            const u32 position = first + index * walkers + walker;
#pragma unroll
            for (u32 quad = 0; quad < KEY_QUADS; ++quad) {
                if (position < end && has(quad, key_width)) {
                    key[index][quad] = Values<4>::at(keys + u64(position) * arguments.keys_width + 4 * LANES * quad);
                }
            }
#pragma unroll
            for (u32 quad = 0; quad < VALUE_QUADS; ++quad) {
                if constexpr (IS_LATENT) {
                    value[index][quad] = key[index][quad];
                } else if (position < end && has(quad, value_width)) {
                    value[index][quad] =
                        Values<4>::at(values + u64(position) * arguments.values_width + 4 * LANES * quad);
                }
            }
        }
        fetch_ahead(first + 2 * AT_ONCE * walkers);

        float scores[HEADS][AT_ONCE];
#pragma unroll
        for (u32 pair = 0; pair < HEADS * AT_ONCE; ++pair) {
            const u32 head = pair / AT_ONCE, index = pair % AT_ONCE;
            float score = 0.0f;
#pragma unroll
            for (u32 channel = 0; channel < 4 * KEY_QUADS; ++channel) {
                score = fmaf(query[head][channel / 4][channel % 4], key[index][channel / 4][channel % 4], score);
            }
#pragma unroll
            for (u32 bit = LANES / 2; bit > 0; bit /= 2) {
                score += __shfl_xor_sync(ALL_LANES, score, bit);
            }
            const bool is_real = first + index * walkers + walker < end;
            scores[head][index] = is_real ? score * arguments.scale : UNSEEN;
        }
#pragma unroll
        for (u32 head = 0; head < HEADS; ++head) {
            float highest = largest[head];
#pragma unroll
            for (u32 index = 0; index < AT_ONCE; ++index) {
                highest = fmaxf(highest, scores[head][index]);
            }
            if (highest > largest[head]) {
                const float fading = quick_exp2(largest[head] - highest);
                largest[head] = highest, total[head] *= fading;
#pragma unroll
                for (u32 channel = 0; channel < 4 * VALUE_QUADS; ++channel) {
                    mixed[head][channel / 4].values[channel % 4] *= fading;
                }
            }
#pragma unroll
            for (u32 index = 0; index < AT_ONCE; ++index) {
                const float share = quick_exp2(scores[head][index] - highest);
                total[head] += share;
#pragma unroll
                for (u32 channel = 0; channel < 4 * VALUE_QUADS; ++channel) {
                    float &sum = mixed[head][channel / 4].values[channel % 4];
                    sum = fmaf(share, value[index][channel / 4][channel % 4], sum);
                }
            }
        }
    }

    // `[walkers, sharers · HEADS]` parts.
    const u32 part_width = value_width + PART_TAIL, block_heads = sharers * HEADS;
#pragma unroll
    for (u32 head = 0; head < HEADS; ++head) {
        float *part = shared<float>() + (team * HEADS + head) * part_width;
#pragma unroll
        for (u32 quad = 0; quad < VALUE_QUADS; ++quad) {
            if (has(quad, value_width)) {
                mixed[head][quad].store(part + 4 * (quad * LANES + lane));
            }
        }
        if (lane == 0) {
            part[value_width] = largest[head], part[value_width + 1] = total[head];
        }
    }
    __syncthreads();
    const u32 busy = start < end ? min(walkers, end - start) : 0;
    for (u32 index = threadIdx.x; index < block_heads * value_width / 4; index += THREADS) {
        const u32 head = 4 * index / value_width, channel = 4 * index % value_width;
        const float *parts = shared<float>() + head * part_width;
        const Merged merged = merge(parts, block_heads * part_width, busy, value_width, channel);
        const u64 own = u64(row) * arguments.heads + blockIdx.y * block_heads + head;
        if (gridDim.x == 1) {
            merged.mean().store(arguments.output + own * value_width + channel);
        } else {
            merged.store(arguments.parts + (own * gridDim.x + blockIdx.x) * part_width, value_width, channel);
        }
    }
}
