// A radix selection. The blocks along x take a part of a row's positions each, and those along y a row. Each stage
// learns one more byte of the bar, which is the rank of the last position to be chosen. Every block learns it for
// itself from the counts of all parts, so nothing is cleared beforehand and no block waits for another.

constexpr u32 BINS = 256, WARPS = THREADS / WARP, AT_ONCE = 8;

struct Search {
    // The bytes of the bar that are known, and how many of the ranks that start with them are chosen.
    u32 bar, wanted;
    // The ranks in earlier parts that are better than those, and that are among them.
    u32 better_before, equal_before;
};

// What a block leaves for later stages.
struct Record {
    u32 counts[DIGITS][BINS];
    Search search;
};
static_assert(sizeof(Record) == RECORD_BYTES);

// Two counts, which are added up together.
DEVICE u64 pair_of(u32 low, u32 high) {
    return u64(high) << 32 | low;
}

// The sum of what the last lanes of the earlier warps give. For all threads.
DEVICE u64 sum_of_earlier_warps(u64 given) {
    __shared__ u64 sums[WARPS];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    if (lane == WARP - 1) {
        sums[warp] = given;
    }
    __syncthreads();
    const u64 sum = lane < warp ? sums[lane] : 0;
    return pair_of(__reduce_add_sync(ALL_LANES, u32(sum)), __reduce_add_sync(ALL_LANES, u32(sum >> 32)));
}

// Finds a byte of the bar. For all threads.
DEVICE Search advance(const Arguments &arguments, Record *records, u32 digit) {
    constexpr u32 TEAMS = THREADS / BINS;
    __shared__ u64 gathered[TEAMS][BINS];
    __shared__ Search found;
    const Search search = digit == 0 ? Search{0, arguments.chosen, 0, 0} : records[blockIdx.x].search;
    // In all parts, and in the earlier ones.
    u64 count = 0;
#pragma unroll 8
    for (u32 part = threadIdx.x / BINS; part < gridDim.x; part += TEAMS) {
        const u32 own = records[part].counts[digit][threadIdx.x % BINS];
        count += pair_of(own, part < blockIdx.x ? own : 0);
    }
    gathered[threadIdx.x / BINS][threadIdx.x % BINS] = count;
    __syncthreads();

    count = 0;
    for (u32 team = 0; team < TEAMS && threadIdx.x < BINS; ++team) {
        count += gathered[team][threadIdx.x];
    }
    u64 through = count;
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, through, distance);
        through += threadIdx.x % WARP >= distance ? earlier : 0;
    }
    through += sum_of_earlier_warps(through);
    if (const u64 better = through - count; u32(better) < search.wanted && search.wanted <= u32(through)) {
        found = {search.bar << 8 | threadIdx.x, search.wanted - u32(better), search.better_before + u32(better >> 32),
                 u32(count >> 32)};
        records[blockIdx.x].search = found;
    }
    __syncthreads();
    return found;
}

// A warp's run of a row's positions.
struct Run {
    const u32 *scores;
    u32 start, end;

    // Calls `visit(position, is_real, rank)` in all lanes, for 32 positions at a time. The lower a rank, the better.
    template <typename Visit> DEVICE void for_each(Visit visit) const {
        for (u32 first = start; first < end; first += AT_ONCE * WARP) {
            u32 bits[AT_ONCE];
#pragma unroll
            for (u32 at = 0; at < AT_ONCE; ++at) {
                bits[at] = scores[min(first + at * WARP + threadIdx.x % WARP, end - 1)];
            }
#pragma unroll
            for (u32 at = 0; at < AT_ONCE; ++at) {
                const u32 position = first + at * WARP + threadIdx.x % WARP;
                visit(position, position < end, bits[at] >> 31 ? bits[at] : bits[at] ^ 0x7fffffffu);
            }
        }
    }
};

// Lists the positions that beat the bar, or are among the first to equal it. For all threads.
DEVICE void list(Run run, Search search, u32 *output) {
    u32 better = 0, equal = 0;
    run.for_each([&](u32, bool is_real, u32 rank) {
        better += is_real && rank < search.bar, equal += is_real && rank == search.bar;
    });
    const u64 own = pair_of(__reduce_add_sync(ALL_LANES, better), __reduce_add_sync(ALL_LANES, equal));
    const u64 before = sum_of_earlier_warps(own);
    if (own == 0) {
        return;
    }
    better = search.better_before + u32(before), equal = search.equal_before + u32(before >> 32);
    const u32 earlier_lanes = (1u << threadIdx.x % WARP) - 1;
    run.for_each([&](u32 position, bool is_real, u32 rank) {
        const bool is_better = is_real && rank < search.bar, is_equal = is_real && rank == search.bar;
        const u32 betters = __ballot_sync(ALL_LANES, is_better), equals = __ballot_sync(ALL_LANES, is_equal);
        const u32 rivals = equal + __popc(equals & earlier_lanes);
        if (is_better || (is_equal && rivals < search.wanted)) {
            output[better + __popc(betters & earlier_lanes) + min(rivals, search.wanted)] = position;
        }
        better += __popc(betters), equal += __popc(equals);
    });
}

KERNEL(select_positions) {
    __shared__ u32 counts[BINS];
    const u64 row = blockIdx.y;
    const u32 stage = arguments.stage, length = (arguments.span + THREADS - 1) / THREADS * WARP;
    const u32 start = blockIdx.x * arguments.span + threadIdx.x / WARP * length;
    const u32 end = min(arguments.reach + blockIdx.y, (blockIdx.x + 1) * arguments.span);
    const Run run = {arguments.scores + row * arguments.positions, start, min(end, start + length)};
    Record *records = static_cast<Record *>(arguments.records) + row * gridDim.x;
    const Search search = stage == 0 ? Search{} : advance(arguments, records, stage - 1);
    if (stage == DIGITS) {
        return list(run, search, arguments.output + row * arguments.chosen);
    }

    if (threadIdx.x < BINS) {
        counts[threadIdx.x] = 0;
    }
    __syncthreads();
    run.for_each([&](u32, bool is_real, u32 rank) {
        const u32 leading = rank >> 8 * (DIGITS - 1 - stage);
        if (is_real && leading >> 8 == search.bar) {
            atomicAdd(&counts[leading % BINS], 1u);
        }
    });
    __syncthreads();
    if (threadIdx.x < BINS) {
        records[blockIdx.x].counts[stage][threadIdx.x] = counts[threadIdx.x];
    }
}
