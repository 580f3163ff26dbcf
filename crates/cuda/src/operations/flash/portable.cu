// A block of four warps takes 128 rows of one head through its positions, `KEYS` at a time. A warp has two strips of 16
// rows, so that each fragment of keys and values serves two products. Heads are padded to `CHANNELS`.

constexpr u32 ROWS = 128, STRIPS = 2, PITCH = CHANNELS <= 64 ? 64 : 128;

// Where a piece of eight channels lies in a tile. Those of eight rows fall into different banks.
DEVICE u32 place(u32 row, u32 piece) {
    return row * PITCH + (piece ^ row % 8) * 8;
}

// The piece that lies `2 · step` pieces beyond one of a row's first two, given that one's place. Written so, a lane has
// only four addresses for each operand, and all else is constant.
DEVICE const u8 *beyond(const u16 *tile, u32 first_place, u32 step) {
    return reinterpret_cast<const u8 *>(tile) + (2 * first_place ^ step % 4 * 32) + step / 4 * 128;
}

// Starts to copy `COUNT` rows of a head from `first` on, with zeros from row `end` on.
template <u32 COUNT>
DEVICE void fetch(const Arguments &arguments, u16 *tile, const u16 *head, u32 stride, u32 first, u32 end) {
    constexpr u32 PIECES = PITCH / 8, AT_ONCE = THREADS / PIECES;
    const u32 piece = threadIdx.x % PIECES, own = threadIdx.x / PIECES;
    const u16 *source = head + u64(first + own) * stride + piece * 8;
    const int rows_left = piece * 8 < arguments.width ? int(end - first - own) : 0;
#pragma unroll
    for (int row = 0; row < int(COUNT); row += AT_ONCE) {
        start_copy(tile + place(own, piece) + row * PITCH, row < rows_left ? source : head, row < rows_left);
        source += u64(AT_ONCE) * stride;
    }
    commit_copies();
}

BOUNDED_KERNEL(flash, 2) {
    u16 *const query_tile = shared<u16>(), *const key_tile = query_tile + ROWS * PITCH;
    u16 *const value_tile = key_tile + KEYS * PITCH;
    const Work work(arguments, blockIdx.x);
    const u32 lane = threadIdx.x % WARP, own_rows = threadIdx.x / WARP * STRIPS * 16, first_row = work.group * ROWS;
    const u32 key_head = work.head / arguments.sharers, end = positions_seen(arguments, first_row + ROWS - 1);
    const u16 *keys = arguments.keys + key_head * arguments.key_head_stride;
    const u16 *values = arguments.values + key_head * arguments.value_head_stride;
    const u16 *queries = arguments.queries + work.head * arguments.query_head_stride;
    fetch<ROWS>(arguments, query_tile, queries, arguments.query_stride, first_row, arguments.rows);
    fetch<KEYS>(arguments, key_tile, keys, arguments.key_stride, 0, end);

    const u32 query_place = place(own_rows + lane % 16, lane / 16), value_place = place(lane % 16, lane / 16);
    const u32 key_place = place(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    Softmax softmax[STRIPS];
    float sums[STRIPS][CHANNELS / 8][4] = {};
    for (u32 first_key = 0; first_key < end; first_key += KEYS) {
        await_copies<0>();
        __syncthreads();
        fetch<KEYS>(arguments, value_tile, values, arguments.value_stride, first_key, end);
        float scores[STRIPS][KEYS / 8][4] = {};
#pragma unroll
        for (u32 step = 0; step < CHANNELS / 16; step++) {
            u32 left[STRIPS][4], right[4];
#pragma unroll
            for (u32 strip = 0; strip < STRIPS; strip++) {
                load_matrices(left[strip], beyond(query_tile + 16 * strip * PITCH, query_place, step));
            }
#pragma unroll
            for (u32 tile = 0; tile < KEYS / 8; tile += 2) {
                load_matrices(right, beyond(key_tile + 8 * tile * PITCH, key_place, step));
#pragma unroll
                for (u32 strip = 0; strip < STRIPS; strip++) {
                    multiply_bf16(scores[strip][tile], left[strip], right[0], right[1]);
                    multiply_bf16(scores[strip][tile + 1], left[strip], right[2], right[3]);
                }
            }
        }

        await_copies<0>();
        __syncthreads();
        if (first_key + KEYS < end) {
            fetch<KEYS>(arguments, key_tile, keys, arguments.key_stride, first_key + KEYS, end);
        }
        u32 shares[STRIPS][KEYS / 16][4];
#pragma unroll
        for (u32 strip = 0; strip < STRIPS; strip++) {
            hide_unseen(arguments, scores[strip], first_row + own_rows + 16 * strip, first_key);
            softmax[strip].absorb(scores[strip]);
            softmax[strip].rescale(sums[strip]);
            round_shares(shares[strip], scores[strip]);
        }
#pragma unroll
        for (u32 step = 0; step < KEYS / 16; step++) {
#pragma unroll
            for (u32 tile = 0; tile < CHANNELS / 8; tile += 2) {
                u32 right[4];
                load_transposed_matrices(right, beyond(value_tile + 16 * step * PITCH, value_place, tile / 2));
#pragma unroll
                for (u32 strip = 0; strip < STRIPS; strip++) {
                    multiply_bf16(sums[strip][tile], shares[strip][step], right[0], right[1]);
                    multiply_bf16(sums[strip][tile + 1], shares[strip][step], right[2], right[3]);
                }
            }
        }
    }
#pragma unroll
    for (u32 strip = 0; strip < STRIPS; strip++) {
        softmax[strip].finish(arguments, sums[strip], first_row + own_rows + 16 * strip, work.head);
    }
}
