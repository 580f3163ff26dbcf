// A radix selection. A workgroup takes one part of a row's positions, and has a thread for each value of a byte. Each
// stage learns one more byte of the bar, which is the rank of the last position to be chosen.
//
// `records` is [rows, parts, RECORD]: the part's counts for each byte, and then its `Search`.

const RECORD = DIGITS * THREADS + SEARCH_WORDS;

struct Search {
    // The bytes of the bar that are known.
    bar: u32,
    // How many of the ranks that start with them are chosen.
    wanted: u32,
    // The ranks in earlier parts that are better than all those.
    better_before: u32,
}

var<workgroup> counts: array<atomic<u32>, THREADS>;
var<workgroup> pairs: array<vec2u, THREADS>;
var<workgroup> found: Search;
// The ranks in earlier parts that start with the known bytes.
var<workgroup> equal_before: u32;

// The lower, the better.
fn rank_at(index: u32) -> u32 {
    let bits = scores(index);
    return select(bits, bits ^ 0x7fffffffu, bits >> 31u == 0u);
}

// The sum of the earlier threads' pairs. Every thread must call it.
fn sum_before(pair: vec2u, thread: u32) -> vec2u {
    var sum = pair;
    for (var distance = 1u; distance < THREADS; distance *= 2u) {
        pairs[thread] = sum;
        workgroupBarrier();
        if thread >= distance { sum += pairs[thread - distance]; }
        workgroupBarrier();
    }
    return sum - pair;
}

// Finds a byte of the bar from the counts of all the row's parts.
fn advance(workgroup: u32, thread: u32, digit: u32) -> Search {
    let own = workgroup * RECORD + DIGITS * THREADS;
    var search = Search(0u, arguments.chosen, 0u);
    if digit > 0u { search = Search(records(own), records(own + 1u), records(own + 2u)); }
    // In all parts, and in the earlier ones.
    var count = vec2u();
    let first = workgroup - workgroup % arguments.parts;
    for (var other = first; other < first + arguments.parts; other++) {
        count += records(other * RECORD + digit * THREADS + thread) * vec2(1u, u32(other < workgroup));
    }
    let better = sum_before(count, thread);
    storageBarrier();
    if better.x < search.wanted && search.wanted <= better.x + count.x {
        found = Search((search.bar << 8u) | thread, search.wanted - better.x, search.better_before + better.y);
        equal_before = count.y;
        set_records(own, found.bar);
        set_records(own + 1u, found.wanted);
        set_records(own + 2u, found.better_before);
    }
    workgroupBarrier();
    return found;
}

// Each thread lists those of a run of positions that beat the bar, or are among the first to equal it.
fn list(row: u32, start: u32, end: u32, thread: u32, search: Search) {
    let run = divide_up(end - start, THREADS);
    let first = start + thread * run;
    let last = min(end, first + run);
    var own = vec2u();
    for (var position = first; position < last; position++) {
        let rank = rank_at(row * arguments.positions + position);
        own += vec2(u32(rank < search.bar), u32(rank == search.bar));
    }
    var before = vec2(search.better_before, equal_before) + sum_before(own, thread);
    for (var position = first; position < last; position++) {
        let rank = rank_at(row * arguments.positions + position);
        if rank < search.bar || (rank == search.bar && before.y < search.wanted) {
            set_output(row * arguments.chosen + before.x + min(before.y, search.wanted), position);
        }
        before += vec2(u32(rank < search.bar), u32(rank == search.bar));
    }
}

fn select_positions(workgroup: u32, thread: u32) {
    let row = workgroup / arguments.parts;
    let span = divide_up(arguments.positions, arguments.parts);
    let end = min(arguments.reach + row, (workgroup % arguments.parts + 1u) * span);
    let start = min(end, workgroup % arguments.parts * span);
    let stage = arguments.stage;
    var search = Search();
    if stage > 0u { search = advance(workgroup, thread, stage - 1u); }
    if stage == DIGITS {
        list(row, start, end, thread, search);
        return;
    }

    atomicStore(&counts[thread], 0u);
    workgroupBarrier();
    for (var position = start + thread; position < end; position += THREADS) {
        let leading = rank_at(row * arguments.positions + position) >> (8u * (DIGITS - 1u - stage));
        if leading >> 8u == search.bar { atomicAdd(&counts[leading & 255u], 1u); }
    }
    workgroupBarrier();
    set_records(workgroup * RECORD + stage * THREADS + thread, atomicLoad(&counts[thread]));
}
