// The first warpgroup finds the shares while the second fetches the next keys. Then each multiplies its half of the
// value channels.

constexpr u32 KEYS = 64, BOXES = KEY_WIDTH / BOX_COLUMNS, BOX_BYTES = KEYS * BOX_ROW_BYTES;

typedef uint4 Boxes[BOXES][KEYS][8];

struct Tiles {
    Boxes queries, keys[2];
    // What each thread of the first warpgroup hands to its twin: shares and factors, and at the end its softmax.
    uint4 shares[KEYS / 16][HALF_THREADS];
    Values<2> factors[HALF_THREADS];
};
static_assert(sizeof(Tiles) == SHARED_BYTES);

DEVICE void load_queries(const Arguments &arguments, Boxes &queries) {
#pragma unroll
    for (u32 at = 0; at < BOXES * QUERIES * 8 / THREADS; at++) {
        const u32 box = at % BOXES, row = (at / BOXES * THREADS + threadIdx.x) / 8, piece = threadIdx.x % 8;
        const u64 query = min(first_query() + row, arguments.queries - 1);
        const Values<8> values = Values<8>::at(arguments.query + query * KEY_WIDTH + box * BOX_COLUMNS + 8 * piece);
        queries[box][row][piece ^ row % 8] = {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
                                              pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7])};
    }
}

// For the second warpgroup.
DEVICE void start_keys(const Arguments &arguments, Boxes &keys, u32 first, u32 end) {
#pragma unroll
    for (u32 pass = 0; pass < KEYS * 8 / HALF_THREADS; pass++) {
        const u32 row = (pass * HALF_THREADS + threadIdx.x % HALF_THREADS) / 8, piece = threadIdx.x % 8;
        const uint4 *source = arguments.keys + min(first + row, end - 1) * KEY_PIECES + piece;
#pragma unroll
        for (u32 box = 0; box < BOXES; box++) {
            start_copy(&keys[box][row][piece ^ row % 8], source + 8 * box);
        }
    }
    commit_copies();
}

KERNEL(latent_attention_hopper) {
    Tiles &tiles = *shared<Tiles>();
    const u32 half = warp_index() / 4, twin = threadIdx.x % HALF_THREADS;
    const u32 end = positions_seen(arguments, first_query() + QUERIES - 1);
    if (half == 1 && end > 0) {
        start_keys(arguments, tiles.keys[0], 0, end);
    }
    load_queries(arguments, tiles.queries);
    const u32 seen[2] = {positions_seen(arguments, own_query(0)), positions_seen(arguments, own_query(1))};
    const Descriptor queries(shared_address(tiles.queries));
    Softmax softmax;
    float sums[VALUE_TILES][4] = {};
    for (u32 first = 0; first < end; first += KEYS) {
        await_copies<0>();
        publish_shared();
        __syncthreads();
        const u32 address = shared_address(tiles.keys[first / KEYS % 2]);
        u32 shares[KEYS / 16][4];
        float factors[2];
        if (half == 0) {
            float scores[KEYS / 8][4];
            open_products();
#pragma unroll
            for (u32 step = 0; step < KEY_WIDTH / 16; step++) {
                const u32 offset = step / 4 * BOX_BYTES + step % 4 * 32;
                start_product(scores, queries.at(offset), Descriptor(address).at(offset), step > 0);
            }
            commit_products();
            await_products<0>();
            pin(scores);
            softmax.absorb(scores, arguments.scale, seen, first, shares, factors);
#pragma unroll
            for (u32 step = 0; step < KEYS / 16; step++) {
                tiles.shares[step][twin] = {shares[step][0], shares[step][1], shares[step][2], shares[step][3]};
            }
            tiles.factors[twin] = {factors[0], factors[1]};
        } else if (first + KEYS < end) {
            start_keys(arguments, tiles.keys[(first / KEYS + 1) % 2], first + KEYS, end);
        }
        __syncthreads();
        if (half == 1) {
#pragma unroll
            for (u32 step = 0; step < KEYS / 16; step++) {
                const uint4 words = tiles.shares[step][twin];
                shares[step][0] = words.x, shares[step][1] = words.y, shares[step][2] = words.z,
                shares[step][3] = words.w;
            }
            factors[0] = tiles.factors[twin][0], factors[1] = tiles.factors[twin][1];
        }
        rescale(sums, factors);
        const Descriptor values(address + half * VALUE_WIDTH / 2 / BOX_COLUMNS * BOX_BYTES, BOX_BYTES);
        pin(sums);
        pin(shares);
        open_products();
#pragma unroll
        for (u32 step = 0; step < KEYS / 16; step++) {
            start_product<true>(sums, shares[step], values.at(16 * step * BOX_ROW_BYTES), true);
        }
        commit_products();
        await_products<0>();
        pin(sums);
    }

    __syncthreads();
    Softmax &handed = reinterpret_cast<Softmax *>(tiles.shares)[twin];
    if (half == 0) {
        handed = softmax;
    }
    __syncthreads();
    write_output(arguments, Softmax(handed), sums);
}
