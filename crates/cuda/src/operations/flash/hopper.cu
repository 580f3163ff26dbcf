// A block stays on its multiprocessor and takes one piece of work after another: 128 rows of a head, 64 for each
// consumer.
//
// In its turn a consumer starts the scores of one tile and the sums of the tile before, even across pieces of work. Its
// softmax then runs beside those sums and the other consumer's products.

constexpr u32 ROWS = 64 * CONSUMERS, BOXES = CHANNELS / BOX_COLUMNS;
constexpr u32 QUERY_BOX_BYTES = ROWS * BOX_ROW_BYTES, KEY_BOX_BYTES = KEYS * BOX_ROW_BYTES;

using QueryRing = Ring<1, BOXES * QUERY_BOX_BYTES, 1>;
using KeyRing = Ring<STAGES, BOXES * KEY_BOX_BYTES, 1>;

struct Rings {
    QueryRing queries;
    KeyRing keys, values;

    DEVICE Rings(u32 start) {
        const u32 key_tiles = start + QueryRing::TILE_BYTES, barriers = key_tiles + 2 * KeyRing::TILE_BYTES;
        keys = {key_tiles, barriers};
        values = {key_tiles + KeyRing::TILE_BYTES, barriers + KeyRing::BARRIER_BYTES};
        queries = {start, barriers + 2 * KeyRing::BARRIER_BYTES};
    }
};

// A piece of work, and the tiles of positions that it sees.
struct Task {
    u32 head, first_row, tiles;

    DEVICE Task(const Arguments &arguments, u32 index) {
        const Work work(arguments, index);
        head = work.head;
        first_row = work.group * ROWS;
        tiles = (positions_seen(arguments, first_row + ROWS - 1) + KEYS - 1) / KEYS;
    }
};

DEVICE void produce_queries(const Arguments &arguments, QueryRing ring) {
    u32 count = 0;
    for (u32 index = blockIdx.x; index < arguments.heads * arguments.groups; index += gridDim.x) {
        const Task task(arguments, index);
        ring.claim(count);
        for (u32 box = 0; box < BOXES; box++) {
            ring.fill<1>(count, box * QUERY_BOX_BYTES, arguments.queries, box * BOX_COLUMNS, task.head, task.first_row);
        }
        count++;
    }
}

DEVICE void produce_positions(const Arguments &arguments, KeyRing ring, const TensorMap &map) {
    u32 count = 0;
    for (u32 index = blockIdx.x; index < arguments.heads * arguments.groups; index += gridDim.x) {
        const Task task(arguments, index);
        const u32 head = task.head / arguments.sharers;
#pragma unroll 1
        for (u32 tile = 0; tile < task.tiles; tile++, count++) {
            ring.claim(count);
            for (u32 box = 0; box < BOXES; box++) {
                ring.fill<1>(count, box * KEY_BOX_BYTES, map, box * BOX_COLUMNS, head, tile * KEYS);
            }
        }
    }
}

DEVICE void consume(const Arguments &arguments, const Rings &rings, u32 warp) {
    const u32 consumer = warp / 4, own_rows = 16 * warp, lane = threadIdx.x % WARP;
    float scores[KEYS / 8][4], sums[CHANNELS / 8][4] = {};
    u32 queries[CHANNELS / 16][4], shares[KEYS / 16][4];
    // The tasks begun, and the tiles whose sums have been started.
    u32 tasks = 0, count = 0;
    u32 index = blockIdx.x;
    Task task(arguments, index);
    Softmax softmax;

    const auto take_queries = [&] {
        rings.queries.await(tasks);
#pragma unroll
        for (u32 step = 0; step < CHANNELS / 16; step++) {
            const u32 row = own_rows + lane % 16, piece = (step % 4 * 2 + lane / 16) ^ lane % 8;
            load_matrices(queries[step], shared<u8>() + step / 4 * QUERY_BOX_BYTES + row * BOX_ROW_BYTES + piece * 16);
        }
        pin(queries);
        __syncwarp();
        rings.queries.release(tasks++);
    };
    const auto start_scores = [&](u32 at) {
        const Descriptor right(rings.keys.tile(at));
        rings.keys.await(at);
        await_turn(consumer);
        open_products();
#pragma unroll
        for (u32 step = 0; step < CHANNELS / 16; step++) {
            start_product<false>(scores, queries[step], right.at(step / 4 * KEY_BOX_BYTES + step % 4 * 32), step > 0);
        }
        commit_products();
    };
    const auto start_sums = [&] {
        const Descriptor right(rings.values.tile(count), KEY_BOX_BYTES);
        rings.values.await(count);
        open_products();
#pragma unroll
        for (u32 step = 0; step < KEYS / 16; step++) {
            start_product<true>(sums, shares[step], right.at(16 * step * BOX_ROW_BYTES), true);
        }
        commit_products();
    };
    const auto take_scores = [&](u32 at, u32 tile) {
        pin(scores);
        rings.keys.release(at);
        hide_unseen(arguments, scores, task.first_row + own_rows, tile * KEYS);
        softmax.absorb(scores);
        pin(scores);
    };
    const auto take_sums = [&] {
        await_products<0>();
        pin(sums);
        pin(shares);
        rings.values.release(count++);
    };
    const auto advance = [&](u32 tile) {
        round_shares(shares, scores);
        pin(shares);
        pin(sums);
        start_scores(count + 1);
        start_sums();
        pass_turn(consumer);
        await_products<1>();
        take_scores(count + 1, tile);
        take_sums();
    };

    if (consumer == 1) {
        pass_turn(consumer);
    }
    take_queries();
    start_scores(0);
    pass_turn(consumer);
    await_products<0>();
    take_scores(0, 0);
    while (true) {
#pragma unroll 1
        for (u32 tile = 1; tile < task.tiles; tile++) {
            advance(tile);
            softmax.rescale(sums);
        }
        index += gridDim.x;
        if (index >= arguments.heads * arguments.groups) {
            break;
        }
        const Task ended = task;
        const Softmax ended_softmax = softmax;
        task = Task(arguments, index);
        softmax = Softmax();
        take_queries();
        advance(0);
        ended_softmax.finish(arguments, sums, ended.first_row + own_rows, ended.head);
#pragma unroll
        for (u32 at = 0; at < CHANNELS / 2; at++) {
            sums[at / 4][at % 4] = 0.0f;
        }
    }
    round_shares(shares, scores);
    pin(shares);
    pin(sums);
    start_sums();
    take_sums();
    softmax.finish(arguments, sums, task.first_row + own_rows, task.head);
}

EAGER_KERNEL(flash_hopper, 1) {
    const Rings rings(shared_address(shared<u8>()));
    if (threadIdx.x == 0) {
        rings.queries.prepare();
        rings.keys.prepare();
        rings.values.prepare();
    }
    __syncthreads();
    await_previous();
    const u32 warp = warp_index();
    if (warp < 4) {
        become_producer();
        if (threadIdx.x == 0) {
            produce_queries(arguments, rings.queries);
        } else if (threadIdx.x == WARP) {
            produce_positions(arguments, rings.keys, arguments.keys);
        } else if (threadIdx.x == 2 * WARP) {
            produce_positions(arguments, rings.values, arguments.values);
        }
    } else {
        become_consumer();
        consume(arguments, rings, warp - 4);
    }
}
