// One block sorts the pairs of a row and a choice by their expert, and cuts each expert's evenly into tiles of at most
// `tokens`. A tile is its expert, its first place and its count. The order within an expert is left to chance, which no
// sum depends on.
KERNEL(sort_choices) {
    constexpr u32 SHARE = EXPERTS / THREADS;
    u32 *places = shared<u32>(), *pair_counts = places + EXPERTS, *tile_counts = pair_counts + THREADS;
    const u32 *choices = arguments.choices, first = threadIdx.x * SHARE, tokens = arguments.tokens;
    for (u32 expert = first; expert < first + SHARE; expert++) {
        places[expert] = 0;
    }
    __syncthreads();
    for (u32 pair = threadIdx.x; pair < arguments.count; pair += THREADS) {
        if (choices[pair] < EXPERTS) {
            atomicAdd(places + choices[pair], 1u);
        }
    }
    __syncthreads();
    u32 place = 0, tile = 0;
    for (u32 expert = first; expert < first + SHARE; expert++) {
        place += places[expert];
        tile += (places[expert] + tokens - 1) / tokens;
    }
    pair_counts[threadIdx.x] = place;
    tile_counts[threadIdx.x] = tile;
    __syncthreads();

    place = tile = 0;
    for (u32 other = 0; other < threadIdx.x; other++) {
        place += pair_counts[other];
        tile += tile_counts[other];
    }
    for (u32 expert = first; expert < first + SHARE; expert++) {
        u32 left = places[expert];
        places[expert] = place;
        arguments.tile_starts[expert] = tile;
        for (u32 tiles = (left + tokens - 1) / tokens; tiles > 0; tiles--) {
            const u32 count = left / tiles;
            arguments.tiles[tile++] = {expert, place, count, 0};
            place += count;
            left -= count;
        }
    }
    if (threadIdx.x == THREADS - 1) {
        arguments.tile_starts[EXPERTS] = tile;
    }
    __syncthreads();
    for (u32 pair = threadIdx.x; pair < arguments.count; pair += THREADS) {
        if (choices[pair] < EXPERTS) {
            arguments.pairs[atomicAdd(places + choices[pair], 1u)] = pair;
        }
    }
}
