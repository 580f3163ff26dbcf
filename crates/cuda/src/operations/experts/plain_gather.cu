// Lists the pairs of each expert in whole tiles of `members`, and fills the rest with ~0. The order depends on the race
// between threads, and no result depends on the order.
KERNEL(gather_pairs) {
    __shared__ u32 taken;
    const u32 places = arguments.tiles * TOKENS;
    u32 *cursors = arguments.members + places;
    const auto for_held_pairs = [&](auto visit) {
        for (u32 pair = threadIdx.x; pair < arguments.pairs; pair += THREADS) {
            const u32 expert = arguments.choices[pair] - arguments.first;
            if (expert < arguments.experts) {
                visit(pair, atomicAdd(cursors + expert, 1u));
            }
        }
    };

    for (u32 place = threadIdx.x; place < places + arguments.experts; place += THREADS) {
        arguments.members[place] = place < places ? ~0u : 0;
    }
    if (threadIdx.x == 0) {
        taken = 0;
    }
    __syncthreads();
    for_held_pairs([](u32, u32) {});
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < arguments.experts; expert += THREADS) {
        cursors[expert] = atomicAdd(&taken, (cursors[expert] + TOKENS - 1) / TOKENS * TOKENS);
    }
    __syncthreads();
    for_held_pairs([&](u32 pair, u32 place) { arguments.members[place] = pair; });
}
