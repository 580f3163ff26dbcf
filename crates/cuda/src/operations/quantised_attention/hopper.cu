// A block of three warpgroups takes 192 rows of head `blockIdx.y` through its tiles.
//
// A warpgroup waits for each of its products, so that scores and sums can share their registers. Meanwhile the other
// two keep the tensor cores and the unit for powers busy. No registers are left for a producer: a record is one copy,
// which the first warp starts on its way.

constexpr u32 WARPS = THREADS / WARP, ROWS = 16 * WARPS, QUERY_BYTES = ROWS * LINE_BYTES;
constexpr u32 STAGE_BYTES = (sizeof(Record) + 1023) / 1024 * 1024;
// The records that are fetched ahead. The other stages let the warpgroups drift apart without waiting for each other.
constexpr u32 AHEAD = STAGES / 2;

struct RecordRing : Ring<STAGES, STAGE_BYTES, 1> {
    // For one thread, before the block meets.
    DEVICE void prepare() const {
        for (u32 stage = 0; stage < STAGES; stage++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full(stage)) : "memory");
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty(stage)), "n"(WARPS) : "memory");
        }
        publish_shared();
    }

    // For one whole warp: waits until all have released the stage, and starts to copy a record there.
    DEVICE void fill(u32 count, const Record *record) const {
        await_phase(empty(count), ~(count / STAGES) & 1);
        asm volatile("{\n.reg .pred chosen;\nelect.sync _|chosen, 0xffffffff;\n"
                     "@chosen mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %3;\n"
                     "@chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];"
                     "\n}" ::"r"(tile(count)),
                     "l"(record), "r"(full(count)), "n"(u32(sizeof(Record)))
                     : "memory");
    }
};

#define STEP(TYPES, LEFT, RIGHT, ADDS) \
    "wgmma.mma_async.sync.aligned.m64n128k32.s32." TYPES " {" PLACES_128 "}, " LEFT ", " RIGHT ", " ADDS ";\n"
#define STEPS_OF(tile) "l"(tile.at(0)), "l"(tile.at(32)), "l"(tile.at(64)), "l"(tile.at(96))
#define WORDS_OF(step) "r"(step[0]), "r"(step[1]), "r"(step[2]), "r"(step[3])

// These start sums [64, 128] = left [64, 128] · right [128, 128]ᵀ, as a group of its own.
DEVICE void start_scores(Integers &sums, Descriptor queries, Descriptor keys) {
    open_products();
    asm volatile(STEP("s8.s8", "%64", "%68", "0") STEP("s8.s8", "%65", "%69", "1")
                 STEP("s8.s8", "%66", "%70", "1") STEP("s8.s8", "%67", "%71", "1")
                 : SUMS_128("=r")
                 : STEPS_OF(queries), STEPS_OF(keys)
                 : "memory");
    commit_products();
}

DEVICE void start_sums(Integers &sums, Shares &shares, Descriptor values) {
    pin(shares);
    open_products();
    asm volatile(STEP("u8.u8", "{%64, %65, %66, %67}", "%80", "0") STEP("u8.u8", "{%68, %69, %70, %71}", "%81", "1")
                 STEP("u8.u8", "{%72, %73, %74, %75}", "%82", "1") STEP("u8.u8", "{%76, %77, %78, %79}", "%83", "1")
                 : SUMS_128("=r")
                 : WORDS_OF(shares[0]), WORDS_OF(shares[1]), WORDS_OF(shares[2]), WORDS_OF(shares[3]), STEPS_OF(values)
                 : "memory");
    commit_products();
}

KERNEL(quantised_attention_hopper) {
    const u32 start = shared_address(shared<u8>());
    const RecordRing ring{{start + QUERY_BYTES, start + QUERY_BYTES + RecordRing::TILE_BYTES}};
    const u32 warp = warp_index(), head = blockIdx.y, first_row = blockIdx.x * ROWS + 16 * warp;
    const u32 tiles = (arguments.positions + TILE - 1) / TILE;
    const Record *records = static_cast<const Record *>(arguments.records) + head * tiles;
    if (warp == 0) {
        if (threadIdx.x == 0) {
            ring.prepare();
        }
        __syncwarp();
        for (u32 tile = 0; tile < min(tiles, AHEAD); tile++) {
            ring.fill(tile, records + tile);
        }
    }
    fetch_queries<ROWS>(arguments, shared<u8>());
    float query_scales[2];
    load_query_scales(arguments, query_scales, first_row);
    await_copies<0>();
    publish_shared();
    __syncthreads();

    Sums sums;
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; tile++) {
        Integers integers;
        ring.await(tile);
        start_scores(integers, Descriptor(start + warp / 4 * 64 * LINE_BYTES), Descriptor(ring.tile(tile)));
        if (warp == 0 && tile + AHEAD < tiles) {
            ring.fill(tile + AHEAD, records + tile + AHEAD);
        }
        const u8 *stage = shared<u8>() + QUERY_BYTES + tile % STAGES * STAGE_BYTES;
        const Scales scales = reinterpret_cast<const Record *>(stage)->scales[threadIdx.x % 4];
        await_products<0>();
        pin(integers);

        Shares shares;
        const Weights weights = share<false>(shares, integers, query_scales, scales, arguments.positions - tile * TILE);
        start_sums(integers, shares, Descriptor(ring.tile(tile) + TILE_BYTES));
        sums.begin_tile(weights);
        await_products<0>();
        pin(shares);
        pin(integers);
        ring.release(tile);
#pragma unroll
        for (u32 group = 0; group < CHANNELS / 8; group++) {
            sums.add(group, integers[group]);
        }
        pin(sums.sums);
    }
    sums.finish(arguments, first_row);
}
