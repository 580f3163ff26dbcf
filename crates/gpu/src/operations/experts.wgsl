// A counting sort in one workgroup. An expert's pairs fill tiles from their start, except that the FEW or fewer that
// would be left for its last tile become singles. Other slots are ABSENT. No sum depends on the order, which varies.

const ABSENT = 0xffffffffu;

// For each expert: its pairs that have been seen, its first slot among the tiles plus the number of its singles, and
// its first slot among the singles.
var<workgroup> seen: array<atomic<u32>, MOST_EXPERTS>;
var<workgroup> tile_starts: array<u32, MOST_EXPERTS>;
var<workgroup> single_starts: array<u32, MOST_EXPERTS>;
var<workgroup> next_in_tiles: atomic<u32>;
var<workgroup> next_in_singles: atomic<u32>;

fn expert_of(pair: u32) -> u32 {
    let choice = choices(pair);
    return select(ABSENT, choice - arguments.first_choice, choice >= arguments.first_choice);
}

fn sort_pairs(workgroup: u32, thread: u32) {
    let size = arguments.tile_size;
    for (var slot = thread; slot < arguments.slots; slot += THREADS) { set_sorted(slot, ABSENT); }
    for (var expert = thread; expert < arguments.experts; expert += THREADS) { atomicStore(&seen[expert], 0u); }
    if thread == 0u {
        atomicStore(&next_in_tiles, 0u);
        atomicStore(&next_in_singles, arguments.first_single);
    }
    storageBarrier();
    workgroupBarrier();

    for (var pair = thread; pair < arguments.pairs; pair += THREADS) {
        let expert = expert_of(pair);
        if expert < arguments.experts { atomicAdd(&seen[expert], 1u); }
    }
    workgroupBarrier();

    for (var expert = thread; expert < arguments.experts; expert += THREADS) {
        let count = atomicExchange(&seen[expert], 0u);
        let singles = select(0u, count % size, count % size <= FEW);
        tile_starts[expert] = atomicAdd(&next_in_tiles, divide_up(count - singles, size) * size) + singles;
        single_starts[expert] = atomicAdd(&next_in_singles, singles);
    }
    workgroupBarrier();

    for (var pair = thread; pair < arguments.pairs; pair += THREADS) {
        let expert = expert_of(pair);
        if expert < arguments.experts {
            let rank = atomicAdd(&seen[expert], 1u);
            let singles = tile_starts[expert] % size;
            let is_single = rank < singles;
            let slot = select(tile_starts[expert] + rank - 2u * singles, single_starts[expert] + rank, is_single);
            // Only a row that names an expert twice can overfill the slots.
            if slot < select(arguments.first_single, arguments.slots, is_single) { set_sorted(slot, pair); }
        }
    }
}
