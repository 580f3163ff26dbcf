// All that kernels need of the hardware and plain C++ cannot say. No other file holds assembly, except those of
// Hopper's own forms, so that the emulator has only this one to stand in for.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__

// In a graph on Hopper, a kernel may start once every block of the one before it has called this.
DEVICE void release_next() {
#if ARCHITECTURE == 90
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the kernels before this one have ended.
DEVICE void await_previous() {
#if ARCHITECTURE == 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A kernel that makes those two calls itself. It touches no tensor before it has waited.
#define EAGER_KERNEL(entry, blocks) \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks) entry(const __grid_constant__ Arguments arguments)

// A kernel of which at least `blocks` blocks must fit on a multiprocessor, which bounds its registers.
#define BOUNDED_KERNEL(entry, blocks)                     \
    DEVICE void entry##_body(const Arguments &arguments); \
    EAGER_KERNEL(entry, blocks) {                         \
        release_next();                                   \
        await_previous();                                 \
        entry##_body(arguments);                          \
    }                                                     \
    DEVICE void entry##_body(const Arguments &arguments)
#define KERNEL(entry) BOUNDED_KERNEL(entry, 1)

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// The block's dynamic shared memory.
template <typename T> DEVICE T *shared() {
    extern __shared__ __align__(1024) u8 dynamic_memory[];
    return reinterpret_cast<T *>(dynamic_memory);
}

DEVICE u32 shared_address(const void *pointer) {
    return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Two values rounded to BF16, `low` in the low half.
DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// left · right + term for two pairs of BF16 values, rounded once. Subnormal values count.
DEVICE u32 fma_bf16(u32 left, u32 right, u32 term) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(left), "r"(right), "r"(term));
    return pair;
}

// 2^x, within two units of the last place.
DEVICE float quick_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// tanh(x), within 2⁻¹¹ of its size.
DEVICE float quick_tanh(float x) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// 1 / x, within a unit of the last place.
DEVICE float quick_inverse(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// 16 bytes that are read once, and so are not worth a place in the nearest cache.
DEVICE uint4 load_once(const void *source) {
    uint4 words;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(source));
    return words;
}

// Starts bringing the 32 bytes around an address into the cache that all multiprocessors share.
DEVICE void prefetch(const void *source) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Adds the products of four signed bytes. NVRTC 12.0 declares `__dp4a` and lacks its code.
DEVICE int dot_bytes(u32 left, u32 right, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
    return sum;
}

// As `__byte_perm`, but a nibble of `selector` whose top bit is set gives eight copies of its byte's top bit.
DEVICE u32 select_bytes(u32 low, u32 high, u32 selector) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

// Starts a copy of 16 bytes to shared memory. Unless `is_real`, it writes zeros and reads nothing.
DEVICE void start_copy(void *target, const void *source, bool is_real = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
                 "r"(is_real ? 16 : 0)
                 : "memory");
}

// Starts such a copy, or does nothing, without a branch.
DEVICE void start_copy_if(bool condition, void *target, const void *source) {
    asm volatile("{\n.reg .pred copies;\nsetp.ne.u32 copies, %2, 0;\n"
                 "@copies cp.async.cg.shared.global [%0], [%1], 16;\n}" ::"r"(shared_address(target)),
                 "l"(source), "r"(u32(condition))
                 : "memory");
}

// Makes a group of the copies that this thread has started.
DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `PENDING` of this thread's groups are under way.
template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8 × 8 matrices of 16-bit values from shared memory. Lane `l` names row `l % 8` of matrix `l / 8`, and gets of
// each matrix the two values at row `l / 4` from column `2 · (l % 4)` on; or those of its transpose.
DEVICE void load_matrices(u32 (&fragments)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_transposed_matrices(u32 (&fragments)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The transpose of one such matrix.
DEVICE u32 transposed(u32 fragment) {
    u32 result;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(fragment));
    return result;
}

// sums [16, 8] += left [16, 16] · right [16, 8] in BF16, with the fragments of PTX's `mma.m16n8k16`.
DEVICE void multiply_bf16(float (&sums)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// sums [16, 8] += left [16, 32] · right [32, 8] in signed bytes, with the fragments of `mma.m16n8k32`.
DEVICE void multiply_int8(int (&sums)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// The same in E4M3. It needs sm_89.
DEVICE void multiply_fp8(float (&sums)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// Four values rounded to E4M3 and held within ±448, `a` in the lowest byte. It needs sm_89.
DEVICE u32 pack_fp8(float a, float b, float c, float d) {
    u32 word;
    asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
}

// The values of the two E4M3 codes in the low half of `pair`. It needs sm_89.
DEVICE float2 unpack_fp8(u32 pair) {
    float2 values;
    asm("{\n.reg .b16 low, high;\n.reg .b32 halves;\ncvt.rn.f16x2.e4m3x2 halves, %2;\nmov.b32 {low, high}, halves;\n"
        "cvt.f32.f16 %0, low;\ncvt.f32.f16 %1, high;\n}"
        : "=f"(values.x), "=f"(values.y)
        : "h"(u16(pair)));
    return values;
}

// Two values rounded to FP16, `low` in the low half. Subnormal results count.
DEVICE u32 pack_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Adds the products of four unsigned bytes.
DEVICE u32 dot_unsigned_bytes(u32 left, u32 right, u32 sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
    return sum;
}

// As `multiply_int8`, for unsigned bytes.
DEVICE void multiply_unsigned(u32 (&sums)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}
