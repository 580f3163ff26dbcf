// The queries stay in registers, since shared memory has no room for them. Each of the two warps that share 16 queries
// holds half of their channels, and the two add their scores up.

constexpr u32 KEYS = 32, KEY_STEPS = KEY_WIDTH / 32;

struct Tiles {
    // The extra piece spreads the rows over the banks.
    uint4 keys[2][KEYS][KEY_PIECES + 1];
    Values<4> scores[KEYS / 8][THREADS];
};
static_assert(sizeof(Tiles) == SHARED_BYTES);

KERNEL(latent_attention) {
    Tiles &tiles = *shared<Tiles>();
    const u32 lane = threadIdx.x % WARP, half = threadIdx.x / HALF_THREADS;
    const u32 end = positions_seen(arguments, first_query() + QUERIES - 1);
    const auto start_keys = [&](u32 first) {
        for (u32 piece = threadIdx.x; first < end && piece < KEYS * KEY_PIECES; piece += THREADS) {
            const bool is_real = first + piece / KEY_PIECES < end;
            start_copy(&tiles.keys[first / KEYS % 2][piece / KEY_PIECES][piece % KEY_PIECES],
                       arguments.keys + (is_real ? first * KEY_PIECES + piece : 0), is_real);
        }
        commit_copies();
    };
    start_keys(0);

    u32 queries[KEY_STEPS][4];
#pragma unroll
    for (u32 at = 0; at < 4 * KEY_STEPS; at++) {
        const u64 query = min(own_query(at % 2), arguments.queries - 1);
        const Values<2> pair =
            Values<2>::at(arguments.query + query * KEY_WIDTH + half * KEY_WIDTH / 2 + at / 2 * 8 + lane % 4 * 2);
        queries[at / 4][at % 4] = pack_bf16(pair[0], pair[1]);
    }
    const u32 seen[2] = {positions_seen(arguments, own_query(0)), positions_seen(arguments, own_query(1))};
    Softmax softmax;
    float sums[VALUE_TILES][4] = {};
    for (u32 first = 0; first < end; first += KEYS) {
        await_copies<0>();
        __syncthreads();
        start_keys(first + KEYS);
        const auto &keys = tiles.keys[first / KEYS % 2];
        float scores[KEYS / 8][4] = {};
        u32 right[4];
#pragma unroll
        for (u32 at = 0; at < KEY_STEPS * KEYS / 16; at++) {
            const u32 step = at / (KEYS / 16), tile = at % (KEYS / 16) * 2;
            load_matrices(right,
                          &keys[8 * tile + lane / 16 * 8 + lane % 8][half * KEY_PIECES / 2 + 2 * step + lane / 8 % 2]);
            multiply_bf16(scores[tile], queries[step], right[0], right[1]);
            multiply_bf16(scores[tile + 1], queries[step], right[2], right[3]);
        }
#pragma unroll
        for (u32 tile = 0; tile < KEYS / 8; tile++) {
            tiles.scores[tile][threadIdx.x] = {scores[tile][0], scores[tile][1], scores[tile][2], scores[tile][3]};
        }
        __syncthreads();
#pragma unroll
        for (u32 tile = 0; tile < KEYS / 8; tile++) {
            const Values<4> other = tiles.scores[tile][threadIdx.x ^ HALF_THREADS];
#pragma unroll
            for (u32 at = 0; at < 4; at++) {
                scores[tile][at] += other[at];
            }
        }

        u32 shares[KEYS / 16][4];
        float factors[2];
        softmax.absorb(scores, arguments.scale, seen, first, shares, factors);
        rescale(sums, factors);
#pragma unroll
        for (u32 at = 0; at < KEYS / 16 * VALUE_TILES / 2; at++) {
            const u32 step = at / (VALUE_TILES / 2), tile = at % (VALUE_TILES / 2) * 2;
            load_transposed_matrices(right, &keys[16 * step + lane % 16][half * VALUE_TILES + tile + lane / 16]);
            multiply_bf16(sums[tile], shares[step], right[0], right[1]);
            multiply_bf16(sums[tile + 1], shares[step], right[2], right[3]);
        }
    }
    write_output(arguments, softmax, sums);
}
