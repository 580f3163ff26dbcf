// How each warp of a tile multiplies on its own.

// The stages that may still be read after the block has met at the next one.
constexpr u32 LINGERING = 0;

// Comes between a thread's copies and the barrier after which they are multiplied.
DEVICE void release_copies() {}

// Adds the products of one group's columns, which start at piece `first` of the rows of `inputs`. `left` is
// `[terms, halves of the group, fragments]`.
template <int TERMS>
DEVICE void multiply_group(float (&sums)[TOKENS / 8][4], const u32 (&left)[TERMS][2][4], const uint4 *inputs, u32 first,
                           u32 count) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (u32 eight = 0; eight < TOKENS / 8; eight++) {
        if (eight / 2 * 16 < count) {
            u32 right[4];
            load_matrices(right, inputs + (8 * eight + lane % 8) * 8 + ((first + lane / 8) ^ lane % 8));
#pragma unroll
            for (u32 at = 0; at < 2 * TERMS; at++) {
                multiply_bf16(sums[eight], left[at / 2][at % 2], right[at % 2 * 2], right[at % 2 * 2 + 1]);
            }
        }
    }
}

DEVICE void await_earlier_groups() {}

DEVICE void await_sums(float (&)[TOKENS / 8][4]) {}

