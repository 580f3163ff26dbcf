// What a compiled kernel asks of the driver. Kernels include it, so it includes nothing: headers are slow to compile.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct dim3 {
    u32 x, y, z;
};

#pragma GCC visibility push(default)
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

// The block's dynamic shared memory.
extern u8 *dynamic_memory;

// Ends the launch with an error that names the kernel, the block and the thread.
[[noreturn]] void fail(const char *format, ...);

// Waits for the block's threads that have not ended, and returns how many of them voted yes.
u32 meet_block(bool vote);

// Waits for the lanes in `mask` that have not ended. `combine` then runs once, on the slots of those `present`.
typedef void Combine(void *const *slots, u32 present);
void meet_warp(u32 mask, void *slot, Combine *combine);

// Fails unless `pointer` is a multiple of `bytes`, with as many bytes of shared memory behind it.
void check_shared(const void *pointer, u32 bytes);

// A copy to shared memory lands only when it is awaited. Until then its target holds garbage.
void start_copy(void *target, const void *source, u32 bytes, u32 real_bytes);
void commit_copies();
void await_copies(u32 pending);

// The warp-wide instructions that are too slow unless they are optimised. Their slots follow.
Combine multiply_bf16, multiply_int8, multiply_unsigned, multiply_fp8, load_matrices, load_transposed_matrices;

struct Product {
    void *sums;
    const u32 *left;
    u32 right[2];
};

struct Matrices {
    u32 *fragments;
    u32 count;
    const void *row;
};

// What every compiled kernel exports, as `emulated_kernel`.
struct Kernel {
    void (*run)(const void *arguments);
    u64 argument_bytes;
    u32 threads;
    // Its static shared memory.
    u8 *shared_start, *shared_end;
};

} // namespace machine
#pragma GCC visibility pop
