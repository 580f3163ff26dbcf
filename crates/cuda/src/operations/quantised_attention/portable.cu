// A block of four warps takes 128 rows of head `blockIdx.y` through its tiles. A warp has two strips of 16 rows, so
// that each fragment of values serves two products. There are registers for only one strip's scores at a time.

constexpr u32 STRIPS = 2, ROWS = THREADS / WARP * STRIPS * 16;

DEVICE void fetch(u8 *tile, const u8 *source) {
#pragma unroll
    for (u32 at = 0; at < TILE_BYTES; at += 16 * THREADS) {
        start_copy(tile + at + 16 * threadIdx.x, source + at + 16 * threadIdx.x);
    }
    commit_copies();
}

// One half of each of a group of eight lines, as the right operands of two products.
DEVICE void load_lines(u32 (&right)[4], const u8 *tile, u32 group, u32 half) {
    load_matrices(right, tile + 8 * group * LINE_BYTES + place(threadIdx.x % 8, 4 * half + threadIdx.x % WARP / 8));
}

// The scores of the 16 rows from `first_row` on. They start from the bits of `ROUNDER`, which saves converting them.
DEVICE void score(Integers &scores, const u8 *query_tile, u32 first_row, const u8 *key_tile) {
    u32 queries[CHANNELS / 32][4], right[4];
#pragma unroll
    for (u32 step = 0; step < CHANNELS / 32; step++) {
        load_matrices(queries[step], query_tile + place(first_row + threadIdx.x % 16, 2 * step + threadIdx.x / 16 % 2));
    }
#pragma unroll
    for (u32 group = 0; group < TILE / 8; group++) {
        const int bias = __float_as_uint(ROUNDER);
        int integers[4] = {bias, bias, bias, bias};
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            load_lines(right, key_tile, group, half);
            multiply_int8(integers, queries[2 * half], right[0], right[1]);
            multiply_int8(integers, queries[2 * half + 1], right[2], right[3]);
        }
#pragma unroll
        for (u32 at = 0; at < 4; at++) {
            scores[group][at] = integers[at];
        }
    }
}

BOUNDED_KERNEL(quantised_attention, 2) {
    u8 *const key_tile = shared<u8>(), *const value_tile = key_tile + TILE_BYTES;
    u8 *const query_tile = value_tile + TILE_BYTES;
    const u32 own_rows = threadIdx.x / WARP * STRIPS * 16, first_row = blockIdx.x * ROWS + own_rows;
    const u32 tiles = (arguments.positions + TILE - 1) / TILE;
    const Record *record = static_cast<const Record *>(arguments.records) + blockIdx.y * tiles;
    fetch_queries<ROWS>(arguments, query_tile);
    fetch(key_tile, record->keys);
    float query_scales[STRIPS][2];
#pragma unroll
    for (u32 strip = 0; strip < STRIPS; strip++) {
        load_query_scales(arguments, query_scales[strip], first_row + 16 * strip);
    }

    Sums sums[STRIPS];
    for (int keys = arguments.positions; keys > 0; keys -= TILE, record++) {
        const Scales scales = record->scales[threadIdx.x % 4];
        await_copies<0>();
        __syncthreads();
        fetch(value_tile, record->values);
        Shares shares[STRIPS];
#pragma unroll
        for (u32 strip = 0; strip < STRIPS; strip++) {
            Integers scores;
            score(scores, query_tile, own_rows + 16 * strip, key_tile);
            if (strip == STRIPS - 1) {
                await_copies<0>();
                __syncthreads();
                if (keys > int(TILE)) {
                    fetch(key_tile, record[1].keys);
                }
            }
            sums[strip].begin_tile(share<true>(shares[strip], scores, query_scales[strip], scales, keys));
        }
#pragma unroll
        for (u32 group = 0; group < CHANNELS / 8; group++) {
            u32 integers[STRIPS][4] = {}, right[4];
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                load_lines(right, value_tile, group, half);
#pragma unroll
                for (u32 strip = 0; strip < STRIPS; strip++) {
                    multiply_unsigned(integers[strip], shares[strip][2 * half], right[0], right[1]);
                    multiply_unsigned(integers[strip], shares[strip][2 * half + 1], right[2], right[3]);
                }
            }
#pragma unroll
            for (u32 strip = 0; strip < STRIPS; strip++) {
                sums[strip].add(group, integers[strip]);
            }
        }
    }
#pragma unroll
    for (u32 strip = 0; strip < STRIPS; strip++) {
        sums[strip].finish(arguments, first_row + 16 * strip);
    }
}
