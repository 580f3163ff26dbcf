// Hopper's own instructions: transaction barriers, the tensor memory accelerator and warpgroup products.
//
// A block is a warpgroup that produces tiles and two that consume them. `CLUSTER` blocks share some of their tiles.
// A tile is made of boxes whose rows hold 64 BF16 values, swizzled over 128 bytes, and starts at a multiple of 1,024.

#define CLUSTER_KERNEL(entry)                                                              \
    extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1) \
        entry(const __grid_constant__ Arguments arguments)

constexpr u32 WARPGROUP = 4 * WARP, CONSUMERS = 2;
constexpr u32 BOX_COLUMNS = 64, BOX_ROW_BYTES = 2 * BOX_COLUMNS;

// The warp's number, in a way that tells the compiler that its lanes agree on it.
DEVICE u32 warp_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

DEVICE void become_producer() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
}

DEVICE void become_consumer() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
}

// Waits for all threads of the cluster.
DEVICE void meet_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Waits until a barrier's phase of this parity is over. After 2³⁴ cycles it ends the kernel with an error.
DEVICE void await_phase(u32 barrier, u32 parity) {
    asm volatile("{\n.reg .pred over;\n.reg .u64 start, now;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n@over bra.uni DONE;\n"
                 "mov.u64 start, %%clock64;\n"
                 "AGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n@over bra.uni DONE;\n"
                 "mov.u64 now, %%clock64;\nsub.u64 now, now, start;\nsetp.lt.u64 over, now, 0x400000000;\n"
                 "@over bra.uni AGAIN;\ntrap;\nDONE:\n}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// `STAGES` tiles of `BYTES` that are filled and emptied in turn, by `SHARERS` blocks in step. Each thread that takes
// part counts the tiles that it has passed.
template <u32 STAGES, u32 BYTES, u32 SHARERS> struct Ring {
    static constexpr u32 TILE_BYTES = STAGES * BYTES, BARRIER_BYTES = 16 * STAGES;
    // Addresses in shared memory.
    u32 tiles, barriers;

    DEVICE u32 tile(u32 count) const { return tiles + count % STAGES * BYTES; }
    DEVICE u32 full(u32 count) const { return barriers + count % STAGES * 16; }
    DEVICE u32 empty(u32 count) const { return full(count) + 8; }

    // For one thread, before the sharers meet.
    DEVICE void prepare() const {
        for (u32 stage = 0; stage < STAGES; stage++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full(stage)) : "memory");
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty(stage)), "n"(SHARERS * CONSUMERS * 4)
                         : "memory");
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    // For the producing thread: waits until all sharers have released the tile, and announces its bytes.
    DEVICE void claim(u32 count) const {
        await_phase(empty(count), ~(count / STAGES) & 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(count)), "n"(BYTES)
                     : "memory");
    }

    // Copies a box to `offset` in a claimed tile: this block's, or that of `BLOCKS` sharers.
    template <u32 BLOCKS>
    DEVICE void fill(u32 count, u32 offset, const TensorMap &map, u32 column, u32 head, u32 row) const {
        if constexpr (BLOCKS == 1) {
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(tile(count) + offset),
                         "l"(&map), "r"(full(count)), "r"(column), "r"(head), "r"(row)
                         : "memory");
        } else {
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(tile(count) + offset),
                         "l"(&map), "r"(full(count)), "r"(column), "r"(head), "r"(row), "h"(u16((1 << BLOCKS) - 1))
                         : "memory");
        }
    }

    DEVICE void await(u32 count) const { await_phase(full(count), count / STAGES & 1); }

    // For every consuming warp.
    DEVICE void release(u32 count) const {
        const u32 lane = threadIdx.x % WARP;
        if constexpr (SHARERS == 1) {
            asm volatile("{\n.reg .pred chosen;\nsetp.eq.u32 chosen, %1, 0;\n"
                         "@chosen mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(empty(count)),
                         "r"(lane)
                         : "memory");
        } else {
            asm volatile("{\n.reg .pred chosen;\n.reg .u32 remote;\nsetp.lt.u32 chosen, %1, %2;\n"
                         "@chosen mapa.shared::cluster.u32 remote, %0, %1;\n"
                         "@chosen mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(empty(count)),
                         "r"(lane), "n"(SHARERS)
                         : "memory");
        }
    }
};

// The two consumers take turns at the tensor cores, through the named barriers 1 and 2.
DEVICE void await_turn(u32 consumer) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(CONSUMERS * WARPGROUP) : "memory");
}

DEVICE void pass_turn(u32 consumer) {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - consumer), "n"(CONSUMERS * WARPGROUP) : "memory");
}

// Adds to two neighbouring values without waiting for them, or does nothing, without a branch.
DEVICE void add_to_memory_if(bool condition, float *target, float first, float second) {
    asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %3, 0;\n"
                 "@adds red.global.add.v2.f32 [%0], {%1, %2};\n}" ::"l"(target),
                 "f"(first), "f"(second), "r"(u32(condition))
                 : "memory");
}

// An operand in shared memory, whose groups of eight rows follow each other. If the sums run along its rows, it may
// span several boxes that lie `box_bytes` apart.
struct Descriptor {
    u32 low;

    DEVICE Descriptor(u32 address, u32 box_bytes = 16) : low((address & 0x3ffff) >> 4 | box_bytes >> 4 << 16) {}

    // Its bits, for the part that starts `offset` bytes on.
    DEVICE u64 at(u32 offset) const {
        constexpr u64 SWIZZLED = 1ull << 62, GROUP_STRIDE = u64(8 * BOX_ROW_BYTES >> 4) << 32;
        return SWIZZLED | GROUP_STRIDE | (low + (offset >> 4));
    }
};

// Lets products see what this thread has stored or copied to shared memory, once it has passed a barrier.
DEVICE void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Comes before products whose registers other instructions have touched.
DEVICE void open_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes a group of the products that have been started.
DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `PENDING` groups are under way.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving the uses of a product's registers across this point.
template <int TILES> DEVICE void pin(float (&sums)[TILES][4]) {
#pragma unroll
    for (int at = 0; at < 4 * TILES; at++) {
        asm volatile("" : "+f"(sums[at / 4][at % 4])::"memory");
    }
}

template <typename Word, int TILES> DEVICE void pin(Word (&fragments)[TILES][4]) {
#pragma unroll
    for (int at = 0; at < 4 * TILES; at++) {
        asm volatile("" : "+r"(fragments[at / 4][at % 4])::"memory");
    }
}

#define PLACES_64 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_80 PLACES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PLACES_128 \
    PLACES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PLACES_160 PLACES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define PLACES_192 \
    PLACES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PLACES_208 PLACES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define PLACES_224 PLACES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define PLACES_256 \
    PLACES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// `KIND` is the constraint of the sums' registers.
#define SUMS_8(KIND, at) KIND(sums[at][0]), KIND(sums[at][1]), KIND(sums[at][2]), KIND(sums[at][3])
#define SUMS_16(KIND, at) SUMS_8(KIND, at), SUMS_8(KIND, at + 1)
#define SUMS_32(KIND, at) SUMS_16(KIND, at), SUMS_16(KIND, at + 2)
#define SUMS_64(KIND) SUMS_32(KIND, 0), SUMS_32(KIND, 4)
#define SUMS_80(KIND) SUMS_64(KIND), SUMS_16(KIND, 8)
#define SUMS_128(KIND) SUMS_64(KIND), SUMS_32(KIND, 8), SUMS_32(KIND, 12)
#define SUMS_160(KIND) SUMS_128(KIND), SUMS_32(KIND, 16)
#define SUMS_192(KIND) SUMS_160(KIND), SUMS_32(KIND, 20)
#define SUMS_208(KIND) SUMS_192(KIND), SUMS_16(KIND, 24)
#define SUMS_224(KIND) SUMS_208(KIND), SUMS_16(KIND, 26)
#define SUMS_256(KIND) SUMS_224(KIND), SUMS_32(KIND, 28)

// Starts sums [64, N] = left [64, 16] · right [N, 16]ᵀ, plus the old sums if it `adds`. Each warp holds 16 rows of the
// sums, and of a `left` in registers, as `multiply_bf16` does. A `TRANSPOSED` right lies as [16, N].
// The letters are the numbers of the operands that follow the sums.
#define PRODUCTS(N, A, B, C, D, E, F, G)                                                                              \
    DEVICE void start_product(float (&sums)[N / 8][4], u64 left, u64 right, bool adds) {                              \
        asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %" #C ", 0;\n"                                           \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" PLACES_##N "}, %" #A ", %" #B       \
                     ", adds, 1, 1, 0, 0;\n}"                                                                         \
                     : SUMS_##N("+f")                                                                                 \
                     : "l"(left), "l"(right), "r"(u32(adds)));                                                        \
    }                                                                                                                 \
    template <bool TRANSPOSED>                                                                                        \
    DEVICE void start_product(float (&sums)[N / 8][4], const u32 (&left)[4], u64 right, bool adds) {                  \
        asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %" #F ", 0;\n"                                           \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" PLACES_##N "}, {%" #A ", %" #B      \
                     ", %" #C ", %" #D "}, %" #E ", adds, 1, 1, %" #G ";\n}"                                          \
                     : SUMS_##N("+f")                                                                                 \
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(u32(adds)),            \
                       "n"(int(TRANSPOSED)));                                                                         \
    }

// Tiles of quantised weights take the widths 80 and 160.
PRODUCTS(64, 32, 33, 34, 35, 36, 37, 38)
PRODUCTS(80, 40, 41, 42, 43, 44, 45, 46)
PRODUCTS(128, 64, 65, 66, 67, 68, 69, 70)
PRODUCTS(160, 80, 81, 82, 83, 84, 85, 86)
PRODUCTS(192, 96, 97, 98, 99, 100, 101, 102)
PRODUCTS(208, 104, 105, 106, 107, 108, 109, 110)
PRODUCTS(224, 112, 113, 114, 115, 116, 117, 118)
PRODUCTS(256, 128, 129, 130, 131, 132, 133, 134)

// The same for left [64, 32] · right [N, 32]ᵀ in signed bytes, and in E4M3, whose sums keep about 14 bits.
#define BYTE_PRODUCTS(N, A, B, C)                                                                                     \
    DEVICE void start_int8_product(int (&sums)[N / 8][4], u64 left, u64 right, bool adds) {                           \
        asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %" #C ", 0;\n"                                           \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" PLACES_##N "}, %" #A ", %" #B           \
                     ", adds;\n}"                                                                                     \
                     : SUMS_##N("+r")                                                                                 \
                     : "l"(left), "l"(right), "r"(u32(adds)));                                                        \
    }                                                                                                                 \
    DEVICE void start_fp8_product(float (&sums)[N / 8][4], u64 left, u64 right, bool adds) {                          \
        asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %" #C ", 0;\n"                                           \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" PLACES_##N "}, %" #A ", %" #B       \
                     ", adds, 1, 1;\n}"                                                                               \
                     : SUMS_##N("+f")                                                                                 \
                     : "l"(left), "l"(right), "r"(u32(adds)));                                                        \
    }

BYTE_PRODUCTS(160, 80, 81, 82)
BYTE_PRODUCTS(192, 96, 97, 98)
BYTE_PRODUCTS(208, 104, 105, 106)
BYTE_PRODUCTS(224, 112, 113, 114)
BYTE_PRODUCTS(256, 128, 129, 130)

