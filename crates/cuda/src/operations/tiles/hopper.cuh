// How the warpgroups of a tile multiply: as in `portable.cuh`, but a group's products run while the next is decoded.

constexpr u32 LINGERING = 1;

DEVICE void release_copies() {
    publish_shared();
}

template <int TERMS>
DEVICE void multiply_group(float (&sums)[TOKENS / 8][4], u32 (&left)[TERMS][2][4], const uint4 *inputs, u32 first,
                           u32) {
    const Descriptor right(shared_address(inputs));
#pragma unroll
    for (auto &term : left) {
        pin(term);
    }
    open_products();
#pragma unroll
    for (u32 at = 0; at < 2 * TERMS; at++) {
        start_product<false>(sums, left[at / 2][at % 2], right.at(16 * first + at % 2 * 32), true);
    }
    commit_products();
}

DEVICE void await_earlier_groups() {
    await_products<1>();
}

DEVICE void await_sums(float (&sums)[TOKENS / 8][4]) {
    await_products<0>();
    pin(sums);
}

