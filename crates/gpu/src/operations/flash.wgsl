// What both kernels share. Scores are in powers of two, and positions count from the start of the span.

// Less than any score that counts, and far above LOWEST, which stands for a position that is not seen.
const NO_SCORE = -1e37;

// A workgroup's queries, and the most positions that any of them sees.
struct Queries { head: u32, key_head: u32, first: u32, positions: u32 }

// Without a mask, the first row already sees every position.
fn seen_by(row: u32) -> u32 {
    let seen = max(arguments.seen_by_first + row, arguments.first_position);
    return min(seen - arguments.first_position, arguments.positions);
}

// Workgroups of the same head are neighbours, so that all but one find its keys in the cache.
fn queries_of(workgroup: u32, size: u32) -> Queries {
    let tiles = divide_up(arguments.rows, size);
    let head = workgroup / tiles;
    let first = workgroup % tiles * size;
    let last = min(first + size, arguments.rows) - 1u;
    return Queries(head, head / (arguments.heads / arguments.key_heads), first, seen_by(last));
}

// The number of a tile's query among all. Rows past the end repeat the last one.
fn index_of(queries: Queries, slot: u32) -> u32 {
    return min(queries.first + slot, arguments.rows - 1u) * arguments.heads + queries.head;
}

// What a query's output stands for: the mean of values whose shares, exp2(score - level), add up to `total`.
struct State { level: f32, total: f32 }

fn load_state(index: u32) -> State {
    if arguments.first_position == 0u { return State(NO_SCORE, 0.0); }
    let at = arguments.first_state + 2u * index;
    return State(workspace(at), workspace(at + 1u));
}

fn store_state(index: u32, state: State) {
    set_workspace(arguments.first_state + 2u * index, state.level);
    set_workspace(arguments.first_state + 2u * index + 1u, state.total);
}
