// The twins of the functions in crates/cuda/src/hardware.cuh that hold assembly, which the compiler cuts out.
#pragma once

#include "language.h"

inline void release_next() {}
inline void await_previous() {}

template <typename T> inline T *shared() { return reinterpret_cast<T *>(machine::dynamic_memory); }

inline u32 round_to_bf16(float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

inline u32 fma_bf16(u32 left, u32 right, u32 term) {
    const auto half = [&](u32 shift) {
        const auto value = [&](u32 pair) { return __uint_as_float(pair >> shift << 16); };
        return fmaf(value(left), value(right), value(term));
    };
    return pack_bf16(half(0), half(16));
}

inline float quick_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }

inline float quick_tanh(float x) { return tanhf(x); }

inline float quick_inverse(float x) { return 1.0f / x; }

inline uint4 load_once(const void *source) { return *static_cast<const uint4 *>(source); }

inline int dot_bytes(u32 left, u32 right, int sum) { return __dp4a(int(left), int(right), sum); }

inline void prefetch(const void *) {}

inline u32 transposed(u32 fragment) {
    const u32 lane = threadIdx.x % 32, source = lane % 4 * 8 + lane / 8, shift = lane / 4 % 2 * 16;
    const u32 low = __shfl_sync(~0u, fragment, source), high = __shfl_sync(~0u, fragment, source + 4);
    return (low >> shift & 0xffff) | high >> shift << 16;
}

inline u32 select_bytes(u32 low, u32 high, u32 selector) {
    const u32 bytes = __byte_perm(low, high, selector), signs = (bytes >> 7 & 0x01010101) * 0xff;
    return __byte_perm(bytes, signs, 0x3210 | (selector >> 1 & 0x4444));
}

inline void start_copy(void *target, const void *source, bool is_real = true) {
    machine::start_copy(target, source, 16, is_real ? 16 : 0);
}

inline void start_copy_if(bool condition, void *target, const void *source) {
    if (condition) {
        start_copy(target, source);
    }
}

inline void commit_copies() { machine::commit_copies(); }

template <int PENDING> inline void await_copies() { machine::await_copies(PENDING); }

template <u32 COUNT> inline void load_matrices(u32 (&fragments)[COUNT], const void *row) {
    machine::Matrices slot{fragments, COUNT, row};
    machine::meet_warp(~0u, &slot, machine::load_matrices);
}

template <u32 COUNT> inline void load_transposed_matrices(u32 (&fragments)[COUNT], const void *row) {
    machine::Matrices slot{fragments, COUNT, row};
    machine::meet_warp(~0u, &slot, machine::load_transposed_matrices);
}

inline void multiply_bf16(float (&sums)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
    machine::Product slot{sums, left, {right_low, right_high}};
    machine::meet_warp(~0u, &slot, machine::multiply_bf16);
}

inline void multiply_int8(int (&sums)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
    machine::Product slot{sums, left, {right_low, right_high}};
    machine::meet_warp(~0u, &slot, machine::multiply_int8);
}

inline void multiply_fp8(float (&sums)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
    machine::Product slot{sums, left, {right_low, right_high}};
    machine::meet_warp(~0u, &slot, machine::multiply_fp8);
}

inline u32 pack_fp8(float a, float b, float c, float d) {
    const auto code = [](float value) {
        // Adding 2²⁰ times its power of two rounds to three bits, and times 2⁻¹²⁰ its exponent is E4M3's.
        const float size = fminf(fabsf(value), 448.0f), rounder = fmaxf(size, 0x1p-6f) * 0x1p20f;
        const float power = __uint_as_float(__float_as_uint(rounder) & 0x7f800000), rounded = size + power - power;
        const u32 sign = __float_as_uint(value) >> 24 & 0x80;
        return value != value ? 0x7f : sign | __float_as_uint(rounded * 0x1p-120f) >> 20;
    };
    return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
}

inline float2 unpack_fp8(u32 pair) {
    const auto value = [](u32 code) {
        const u32 exponent = code >> 3 & 15, steps = exponent ? (8 + code % 8) << (exponent - 1) : code % 8;
        return code % 128 == 127 ? __uint_as_float(0x7fc00000) : float(steps) / (code & 128 ? -512.0f : 512.0f);
    };
    return {value(pair & 255), value(pair >> 8 & 255)};
}

inline void multiply_unsigned(u32 (&sums)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
    machine::Product slot{sums, left, {right_low, right_high}};
    machine::meet_warp(~0u, &slot, machine::multiply_unsigned);
}

inline u32 dot_unsigned_bytes(u32 left, u32 right, u32 sum) {
    for (u32 shift = 0; shift < 32; shift += 8) {
        sum += (left >> shift & 0xff) * (right >> shift & 0xff);
    }
    return sum;
}

inline u32 pack_f16(float low, float high) {
    const auto half = [](float value) -> u32 {
        const u32 sign = __float_as_uint(value) >> 16 & 0x8000, bits = __float_as_uint(value) & 0x7fffffff;
        const u32 normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
        return sign | (bits < 0x38800000 ? u32(rintf(fabsf(value) * 0x1p24f)) : normal < 0x7c00 ? normal : 0x7c00);
    };
    return half(low) | half(high) << 16;
}
