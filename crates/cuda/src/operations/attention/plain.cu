// The queries whose sums over the values one thread keeps.
constexpr u32 BUNDLE = QUERIES < 8 ? QUERIES : 8;

// A tile of queries at work on one block of positions. Queries beyond the last repeat it, and see no position.
struct Tile {
    // The scores, and then the shares.
    alignas(16) float shares[BLOCK][SPACING];
    // Each query's place in `[rows, heads]`, and the positions that it sees.
    u64 places[QUERIES];
    u32 seen[QUERIES];
    Softmax so_far[QUERIES];
    Merge merges[QUERIES];

    // How many positions of the block from `start` on a query sees.
    DEVICE u32 seen_from(u32 start, u32 query) const {
        return min(max(seen[query], start) - start, BLOCK);
    }
};

// One channel of the tile's queries, in shared memory.
DEVICE float *staged_queries(u32 channel) {
    return shared<float>() + channel * SPACING;
}

// A warp takes a few positions at a time.
DEVICE void score(const Arguments &arguments, Tile &tile, const float *keys, u32 count) {
    constexpr u32 KEYS = QUERIES < 16 ? 8 : 4, STEPS = 4;
    const u32 width = arguments.key_width, stride = arguments.key_heads * width, lane = threadIdx.x % WARP;
    for (u32 first = threadIdx.x / WARP * KEYS; first < count; first += THREADS / WARP * KEYS) {
        float sums[KEYS * QUERIES] = {};
        for (u32 channel = lane; channel < width; channel += STEPS * WARP) {
            float values[KEYS][STEPS];
#pragma unroll
            for (u32 index = 0; index < KEYS; index++) {
                const float *key = keys + u64(min(first + index, count - 1)) * stride + channel;
#pragma unroll
                for (u32 step = 0; step < STEPS; step++) {
                    values[index][step] = channel + step * WARP < width ? key[step * WARP] : 0.0f;
                }
            }
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                if (channel + step * WARP < width) {
                    const auto queries = Values<QUERIES>::at(staged_queries(channel + step * WARP));
#pragma unroll
                    for (u32 index = 0; index < KEYS * QUERIES; index++) {
                        sums[index] = fmaf(queries[index % QUERIES], values[index / QUERIES][step], sums[index]);
                    }
                }
            }
        }
        sum_lanes_of_each(sums, [&](u32 index, float sum) {
            tile.shares[first + index / QUERIES][index % QUERIES] = sum * arguments.scale;
        });
    }
}

// A warp turns a query's scores into shares.
DEVICE void share(const Arguments &arguments, Tile &tile, u32 block) {
    const u32 lane = threadIdx.x % WARP;
    for (u32 query = threadIdx.x / WARP; query < QUERIES; query += THREADS / WARP) {
        const u32 count = tile.seen_from(block * BLOCK, query);
        float largest = LOWEST, total = 0.0f;
        for (u32 position = lane; position < count; position += WARP) {
            largest = fmaxf(largest, tile.shares[position][query]);
        }
        largest = largest_of_lanes(largest);
        for (u32 position = lane; position < count; position += WARP) {
            total += tile.shares[position][query] = exact_exp(tile.shares[position][query] - largest);
        }
        total = sum_lanes(total);
        if (lane == 0 && count > 0) {
            if constexpr (SPLIT) {
                *reinterpret_cast<Softmax *>(partial(arguments, tile.places[query], block)) = {largest, total};
            } else {
                tile.merges[query] = tile.so_far[query].absorb({largest, total});
            }
        }
    }
}

// A thread adds up one channel of the values for a bundle of queries. The sums so far wait in the output.
DEVICE void weigh(const Arguments &arguments, const Tile &tile, const float *values, u32 block) {
    const u32 width = arguments.value_width, stride = arguments.key_heads * arguments.value_stride;
    for (u32 item = threadIdx.x; item < width * (QUERIES / BUNDLE); item += THREADS) {
        const u32 channel = item % width, first = item / width * BUNDLE;
        u32 counts[BUNDLE], most = 0;
#pragma unroll
        for (u32 query = 0; query < BUNDLE; query++) {
            counts[query] = tile.seen_from(block * BLOCK, first + query);
            most = max(most, counts[query]);
        }
        // The first query sees the fewest positions, so those need no test.
        float sums[BUNDLE] = {};
        const auto add = [&](u32 position, bool is_seen_by_all) {
            const float value = values[u64(position) * stride + channel];
            const auto shares = Values<BUNDLE>::at(&tile.shares[position][first]);
#pragma unroll
            for (u32 query = 0; query < BUNDLE; query++) {
                if (is_seen_by_all || position < counts[query]) {
                    sums[query] = fmaf(shares[query], value, sums[query]);
                }
            }
        };
#pragma unroll 16
        for (u32 position = 0; position < counts[0]; position++) {
            add(position, true);
        }
        for (u32 position = counts[0]; position < most; position++) {
            add(position, false);
        }

#pragma unroll
        for (u32 index = 0; index < BUNDLE; index++) {
            const u32 query = first + index;
            if (counts[index] > 0 && SPLIT) {
                partial(arguments, tile.places[query], block)[2 + channel] = sums[index];
            } else if (counts[index] > 0) {
                float &output = arguments.output[tile.places[query] * width + channel];
                const float sum = tile.merges[query](block == 0 ? 0.0f : output, sums[index]);
                output = tile.seen[query] <= (block + 1) * BLOCK ? sum / tile.so_far[query].total : sum;
            }
        }
    }
}

BOUNDED_KERNEL(attend, 2) {
    __shared__ Tile tile;
    // A key head's queries are ordered [row][head]. Its last tiles start first, since they see the most.
    const u32 group = arguments.heads / arguments.key_heads, tiles = gridDim.x / arguments.key_heads;
    const u32 key_head = blockIdx.x / tiles;
    const u64 first = u64(tiles - 1 - blockIdx.x % tiles) * QUERIES, last = u64(arguments.rows) * group - 1;
    const auto member = [&](u32 query) { return first + query < last ? first + query : last; };
    if (const u32 query = threadIdx.x; query < QUERIES) {
        const u32 row = member(query) / group;
        tile.places[query] = u64(row) * arguments.heads + key_head * group + member(query) % group;
        tile.seen[query] = first + query <= last ? positions_seen(arguments, row) : 0;
        tile.so_far[query] = {LOWEST, 0.0f};
    }
    __syncthreads();
    for (u32 query = threadIdx.x / WARP; query < QUERIES; query += THREADS / WARP) {
        const float *source = arguments.query + tile.places[query] * arguments.key_width;
        for (u32 channel = threadIdx.x % WARP; channel < arguments.key_width; channel += WARP) {
            staged_queries(channel)[query] = source[channel];
        }
    }

    const u32 seen = positions_seen(arguments, member(QUERIES - 1) / group);
    const u32 first_block = arguments.first_block + blockIdx.y, end = SPLIT ? first_block + 1 : arguments.blocks;
    for (u32 block = first_block; block < end && block * BLOCK < seen; block++) {
        const u64 head = u64(block) * BLOCK * arguments.key_heads + key_head;
        __syncthreads();
        score(arguments, tile, arguments.keys + head * arguments.key_width, min(seen - block * BLOCK, BLOCK));
        __syncthreads();
        share(arguments, tile, block);
        __syncthreads();
        weigh(arguments, tile, arguments.values + head * arguments.value_stride, block);
    }
}
