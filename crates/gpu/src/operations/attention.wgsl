// `partials` is [tiles, tile_size, blocks, VALUE_WIDTH + 2]: a block's outputs, then its largest score and its total.

const PARTIAL_WIDTH = VALUE_WIDTH + 2u;

struct Query {
    // `row * heads + head`
    index: u32,
    key_head: u32,
    // The positions that it sees.
    positions: u32,
    // If not, the other members describe the tile's last query.
    exists: bool,
}

// The query in a slot of one of this launch's tiles.
fn query_in(launch_tile: u32, slot: u32) -> Query {
    let tile = arguments.first_tile + launch_tile;
    let key_head = tile % arguments.key_heads;
    let sharing = arguments.heads / arguments.key_heads;
    let first = tile / arguments.key_heads * arguments.tile_size;
    let member = min(first + slot, min(first + arguments.tile_size, arguments.rows * sharing) - 1u);
    let row = member / sharing;
    let index = row * arguments.heads + key_head * sharing + member % sharing;
    let unseen = select(0u, arguments.rows - 1u - row, arguments.causal != 0u);
    return Query(index, key_head, arguments.positions - unseen, member == first + slot);
}

fn start_of_partial(tile: u32, slot: u32, block: u32) -> u32 {
    return ((tile * arguments.tile_size + slot) * arguments.blocks + block) * PARTIAL_WIDTH;
}

// A launch's keys and values start at its first block.
fn within_span(position: u32) -> u32 {
    return position - arguments.first_block * arguments.block_size;
}

fn start_of_key(position: u32, key_head: u32) -> u32 {
    return (within_span(position) * arguments.key_heads + key_head) * KEY_WIDTH;
}

fn start_of_value(position: u32, key_head: u32) -> u32 {
    return (within_span(position) * arguments.key_heads + key_head) * arguments.value_stride;
}

// Four of the 32 lanes of a score.
fn score_lanes(query_start: u32, key_start: u32, first: u32) -> vec4f {
    var sums = vec4f();
    for (var channel = first; channel < KEY_WIDTH; channel += 4u * LANE_THREADS) {
        let remaining = KEY_WIDTH - channel;
        sums = fma(query_quad(query_start + channel, remaining), keys_quad(key_start + channel, remaining), sums);
    }
    return sums;
}

fn exact_score(q: u32, k: u32) -> f32 {
    let even = (score_lanes(q, k, 0u) + score_lanes(q, k, 16u)) + (score_lanes(q, k, 8u) + score_lanes(q, k, 24u));
    let odd = (score_lanes(q, k, 4u) + score_lanes(q, k, 20u)) + (score_lanes(q, k, 12u) + score_lanes(q, k, 28u));
    let quad = even + odd;
    return ((quad.x + quad.z) + (quad.y + quad.w)) * arguments.scale;
}

var<workgroup> scores: array<f32, BLOCK>;
var<workgroup> shares: array<f32, BLOCK>;

// A workgroup for one block of one query, in the reference's order: a thread for each position, then for each channel.
fn attend(workgroup: u32, thread: u32) {
    let tile = workgroup % arguments.tiles;
    let block = arguments.first_block + workgroup / arguments.tiles;
    let own = query_in(tile, 0u);
    let first = block * BLOCK;
    if first >= own.positions { return; }
    let count = min(BLOCK, own.positions - first);

    if thread < count {
        scores[thread] = exact_score(own.index * KEY_WIDTH, start_of_key(first + thread, own.key_head));
    }
    workgroupBarrier();
    var largest = LOWEST;
    shares[thread] = 0.0;
    if thread < count {
        for (var other = 0u; other < count; other++) { largest = max(largest, scores[other]); }
        shares[thread] = exponential(scores[thread] - largest);
    }
    workgroupBarrier();
    var sums = vec4f();
    if thread < LANE_THREADS {
        for (var at = 4u * thread; at < count; at += 4u * LANE_THREADS) {
            sums += vec4(shares[at], shares[at + 1u], shares[at + 2u], shares[at + 3u]);
        }
    }
    let total = sum_team(sums, thread, LANE_THREADS);

    let start = start_of_partial(tile, 0u, block);
    if thread == 0u {
        set_partials(start + VALUE_WIDTH, largest);
        set_partials(start + VALUE_WIDTH + 1u, total);
    }
    for (var channel = thread; channel < VALUE_WIDTH; channel += THREADS) {
        var sum = 0.0;
        for (var at = 0u; at < count; at++) {
            sum = fma(shares[at], values(start_of_value(first + at, own.key_head) + channel), sum);
        }
        set_partials(start + channel, sum);
    }
}

// The largest score so far, the total and one output.
fn merged(earlier: vec3f, later: vec3f) -> vec3f {
    let largest = max(earlier.x, later.x);
    let kept = exponential(earlier.x - largest) * earlier.yz;
    return vec3(largest, fma(vec2(exponential(later.x - largest)), later.yz, kept));
}

fn partial_of(first: u32, block: u32, channel: u32) -> vec3f {
    let start = first + block * PARTIAL_WIDTH;
    return vec3(partials(start + VALUE_WIDTH), partials(start + VALUE_WIDTH + 1u), partials(start + channel));
}

// A thread for each output, and a workgroup within one query.
fn merge_blocks(workgroup: u32, thread: u32) {
    let parts = divide_up(VALUE_WIDTH, THREADS);
    let tile = workgroup / parts / arguments.tile_size;
    let slot = workgroup / parts % arguments.tile_size;
    let own = query_in(tile, slot);
    let channel = workgroup % parts * THREADS + thread;
    if !own.exists || channel >= VALUE_WIDTH { return; }

    let first = start_of_partial(tile, slot, 0u);
    let blocks = divide_up(own.positions, arguments.block_size);
    var sums = partial_of(first, 0u, channel);
    var block = 1u;
    // The loads of four blocks are under way at once, since decode is bound by their latency.
    for (; block + 4u <= blocks; block += 4u) {
        let a = partial_of(first, block, channel);
        let b = partial_of(first, block + 1u, channel);
        let c = partial_of(first, block + 2u, channel);
        let d = partial_of(first, block + 3u, channel);
        sums = merged(merged(merged(merged(sums, a), b), c), d);
    }
    for (; block < blocks; block++) { sums = merged(sums, partial_of(first, block, channel)); }
    set_output(own.index * VALUE_WIDTH + channel, divide(sums.z, sums.y));
}
