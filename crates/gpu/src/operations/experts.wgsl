// A counting sort in one workgroup. Each expert's pairs fill whole tiles from their start; the other slots are ABSENT.
// The order within an expert varies from run to run, but no sum depends on it.

const ABSENT = 0xffffffffu;

// First the number of each expert's pairs, then its next free slot.
var<workgroup> cursors: array<atomic<u32>, MOST_EXPERTS>;
var<workgroup> slots_taken: atomic<u32>;

fn expert_of(pair: u32) -> u32 {
    let choice = choices(pair);
    return select(ABSENT, choice - arguments.first_choice, choice >= arguments.first_choice);
}

fn sort_pairs(workgroup: u32, thread: u32) {
    for (var slot = thread; slot < arguments.slots; slot += THREADS) { set_sorted(slot, ABSENT); }
    for (var expert = thread; expert < arguments.experts; expert += THREADS) { atomicStore(&cursors[expert], 0u); }
    if thread == 0u { atomicStore(&slots_taken, 0u); }
    storageBarrier();
    workgroupBarrier();

    for (var pair = thread; pair < arguments.pairs; pair += THREADS) {
        let expert = expert_of(pair);
        if expert < arguments.experts { atomicAdd(&cursors[expert], 1u); }
    }
    workgroupBarrier();

    for (var expert = thread; expert < arguments.experts; expert += THREADS) {
        let slots = divide_up(atomicLoad(&cursors[expert]), arguments.tile_size) * arguments.tile_size;
        atomicStore(&cursors[expert], atomicAdd(&slots_taken, slots));
    }
    workgroupBarrier();

    for (var pair = thread; pair < arguments.pairs; pair += THREADS) {
        let expert = expert_of(pair);
        if expert < arguments.experts {
            // Only a row that names an expert twice can overfill the tiles.
            let slot = atomicAdd(&cursors[expert], 1u);
            if slot < arguments.slots { set_sorted(slot, pair); }
        }
    }
}
