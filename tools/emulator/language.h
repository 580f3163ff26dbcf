// What CUDA C++ has and C++ lacks: its keywords, vector types and intrinsics, as far as kernels are likely to use them.
#pragma once

#include "machine.h"

#define __device__
#define __host__
#define __global__ inline
#define __forceinline__ inline
#define __noinline__
#define __constant__ const
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : machine::fail("a false assumption"))
// One block runs at a time. Nothing else is in a kernel's .bss, which the driver fills with garbage for each block.
#define __shared__ static

typedef unsigned long size_t;
extern "C" int printf(const char *, ...);

template <typename To, typename From> inline To same_bits(From value) { return __builtin_bit_cast(To, value); }

// Vectors have the alignment that the hardware demands, and the compiler checks every access to them.
#define VECTORS(name, T)                                                  \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                    \
    struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }            \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char)
VECTORS(uchar, u8)
VECTORS(short, short)
VECTORS(ushort, u16)
VECTORS(int, int)
VECTORS(uint, u32)
VECTORS(ulonglong, u64)
VECTORS(float, float)
#undef VECTORS

// Numbers

inline float __uint_as_float(u32 bits) { return same_bits<float>(bits); }
inline float __int_as_float(int bits) { return same_bits<float>(bits); }
inline u32 __float_as_uint(float value) { return same_bits<u32>(value); }
inline int __float_as_int(float value) { return same_bits<int>(value); }

#define UNARY(name) \
    inline float name(float x) { return __builtin_##name(x); }
UNARY(fabsf) UNARY(sqrtf) UNARY(floorf) UNARY(ceilf) UNARY(truncf) UNARY(rintf) UNARY(roundf)
UNARY(expf) UNARY(exp2f) UNARY(logf) UNARY(log2f) UNARY(log1pf) UNARY(tanhf) UNARY(sinf) UNARY(cosf)
#undef UNARY

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaxf(float a, float b) { return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b || (a == b && __builtin_signbit(a)) ? a : b; }
inline float copysignf(float size, float sign) { return __builtin_copysignf(size, sign); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __int2float_rn(int value) { return float(value); }

inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(fmaxf(x, -0x1p31f)); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }

template <typename A, typename B> constexpr auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <typename A, typename B> constexpr auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline int abs(int value) { return value < 0 ? -value : value; }

// Bits

inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline int __popcll(u64 bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) >> shift % 32; }
inline u32 __funnelshift_l(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) << shift % 32 >> 32; }

// Only three bits of each selector count here, unlike in PTX's `prmt`.
inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    const u64 bytes = u64(high) << 32 | low;
    const auto pick = [=](u32 place) { return u32(u8(bytes >> 8 * (selectors >> 4 * place & 7))) << 8 * place; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

template <typename Left, typename Right> inline int dot_of_bytes(u32 a, u32 b) {
    return Left(a) * Right(b) + Left(a >> 8) * Right(b >> 8) + Left(a >> 16) * Right(b >> 16) +
           Left(a >> 24) * Right(b >> 24);
}
inline int __dp4a(int a, int b, int sum) { return sum + dot_of_bytes<signed char, signed char>(a, b); }
inline u32 __dp4a(u32 a, u32 b, u32 sum) { return sum + dot_of_bytes<u8, u8>(a, b); }
inline u32 __vsub4(u32 a, u32 b) { return ((a | 0x80808080) - (b & 0x7f7f7f7f)) ^ ((a ^ ~b) & 0x80808080); }

// Memory. A thread runs until it waits, so every update is atomic.

template <typename T> struct Exactly { typedef T Type; };
#define ATOMIC(name, update)                                                       \
    template <typename T> inline T name(T *target, typename Exactly<T>::Type value) { \
        const T old = *target;                                                     \
        return *target = update, old;                                              \
    }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicSub, old - value) ATOMIC(atomicExch, value)
ATOMIC(atomicMin, min(old, value)) ATOMIC(atomicMax, max(old, value)) ATOMIC(atomicInc, old >= value ? 0 : old + 1)
ATOMIC(atomicAnd, old & value) ATOMIC(atomicOr, old | value)
#undef ATOMIC

template <typename T> inline T __ldg(const T *source) { return *source; }
template <typename T> inline T __ldcg(const T *source) { return *source; }
template <typename T> inline T __ldcs(const T *source) { return *source; }
template <typename T> inline T __ldcv(const T *source) { return *source; }
template <typename T> inline void __stcg(T *target, typename Exactly<T>::Type value) { *target = value; }
template <typename T> inline void __stcs(T *target, typename Exactly<T>::Type value) { *target = value; }
inline size_t __cvta_generic_to_shared(const void *pointer) { return reinterpret_cast<size_t>(pointer); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __trap() { machine::fail("a trap"); }

// Blocks and warps

inline void __syncthreads() { machine::meet_block(false); }
inline int __syncthreads_count(int vote) { return machine::meet_block(vote); }
inline int __syncthreads_or(int vote) { return machine::meet_block(vote) > 0; }
inline int __syncthreads_and(int vote) { return machine::meet_block(!vote) == 0; }

// Gives each lane in `mask` the result of `Rule::of(the values, which lanes gave one, its own argument)`.
template <typename Rule> inline u64 across_lanes(u32 mask, u64 value, u32 argument = 0) {
    struct Slot { u64 value; u32 argument; } slot{value, argument};
    machine::meet_warp(mask, &slot, [](void *const *slots, u32 present) {
        u64 values[32];
        for (u32 lane = 0; lane < 32; lane++) {
            values[lane] = present >> lane & 1 ? static_cast<Slot *>(slots[lane])->value : ~0ull;
        }
        for (u32 rest = present; rest; rest &= rest - 1) {
            Slot &slot = *static_cast<Slot *>(slots[__builtin_ctz(rest)]);
            slot.value = Rule::of(values, present, slot.argument);
        }
    });
    return slot.value;
}

template <typename T> inline T shuffle(u32 mask, T value, u32 source) {
    struct Pick { static u64 of(const u64 *values, u32, u32 source) { return values[source]; } };
    u64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = across_lanes<Pick>(mask, bits, source % 32);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <typename T> inline T __shfl_sync(u32 mask, T value, u32 source, u32 width = 32) {
    return shuffle(mask, value, threadIdx.x / width * width + source % width);
}
template <typename T> inline T __shfl_xor_sync(u32 mask, T value, u32 bits, u32 width = 32) {
    return shuffle(mask, value, (threadIdx.x ^ bits) / width > threadIdx.x / width ? threadIdx.x : threadIdx.x ^ bits);
}
template <typename T> inline T __shfl_up_sync(u32 mask, T value, u32 distance, u32 width = 32) {
    return shuffle(mask, value, threadIdx.x - (threadIdx.x % width < distance ? 0 : distance));
}
template <typename T> inline T __shfl_down_sync(u32 mask, T value, u32 distance, u32 width = 32) {
    return shuffle(mask, value, threadIdx.x + (threadIdx.x % width + distance < width ? distance : 0));
}

#define FOLD(name, T, first, step)                                                \
    inline T name(u32 mask, T own) {                                              \
        struct Fold {                                                             \
            static u64 of(const u64 *values, u32 present, u32 argument) {         \
                T result = first;                                                 \
                for (u32 lane = 0; lane < 32; lane++) {                           \
                    const T value = values[lane];                                 \
                    result = present >> lane & 1 ? step : result;                 \
                }                                                                 \
                return result;                                                    \
            }                                                                     \
        };                                                                        \
        return across_lanes<Fold>(mask, own, own);                                \
    }
FOLD(__ballot_sync, u32, 0, result | u32(value != 0) << lane)
FOLD(__match_any_sync, u32, 0, result | u32(value == argument) << lane)
FOLD(__reduce_or_sync, u32, 0, result | value)
FOLD(__reduce_add_sync, u32, 0, result + value) FOLD(__reduce_add_sync, int, 0, result + value)
FOLD(__reduce_min_sync, u32, argument, min(result, value)) FOLD(__reduce_min_sync, int, argument, min(result, value))
FOLD(__reduce_max_sync, u32, argument, max(result, value)) FOLD(__reduce_max_sync, int, argument, max(result, value))
#undef FOLD

inline int __any_sync(u32 mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(u32 mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline void __syncwarp(u32 mask = ~0u) { machine::meet_warp(mask, nullptr, nullptr); }
