// A workgroup of 128 threads for one block of up to 16 queries that share a key head, so that each key and value that a
// thread loads meets four queries.

// Quads of queries.
const QUADS = 4u;
// The threads that share the channels of a score, and the positions that the workgroup scores in a turn.
const SPLIT = 4u;
const POSITIONS_PER_TURN = THREADS / QUADS;

var<workgroup> tile_shares: array<vec4f, BLOCK * QUADS>; // [position, quad]: first the scores
var<workgroup> split_scores: array<mat4x4f, THREADS>;

fn four_queries(starts: vec4u) -> mat4x4f {
    return mat4x4f(query_quad(starts.x, 4u), query_quad(starts.y, 4u), query_quad(starts.z, 4u), query_quad(starts.w, 4u));
}

// One thread's part of the scores of four queries at four positions.
fn score_block(query_starts: vec4u, key_starts: vec4u, part: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var channel = 4u * part; channel < KEY_WIDTH; channel += 4u * SPLIT) {
        let queries = four_queries(query_starts + channel);
        let at = key_starts + channel;
        sums = mat4x4f(
            add_products(sums[0], queries, keys_quad(at.x, 4u)), add_products(sums[1], queries, keys_quad(at.y, 4u)),
            add_products(sums[2], queries, keys_quad(at.z, 4u)), add_products(sums[3], queries, keys_quad(at.w, 4u)));
    }
    return sums;
}

fn add_values(sums: mat4x4f, factors: vec4f, channels: vec4f) -> mat4x4f { return add_outer_product(sums, channels, factors); }

fn attend_tiled(workgroup: u32, thread: u32) {
    let tile = workgroup / arguments.blocks;
    let block = workgroup % arguments.blocks;
    let last = query_in(tile, arguments.tile_size - 1u);
    let first = block * arguments.block_size;
    if first >= last.positions { return; }
    let count = min(arguments.block_size, last.positions - first);

    // Scores. After the parts are added, a thread owns one quad of queries at every 32nd position.
    let part = thread % SPLIT;
    let quad = thread / SPLIT % QUADS;
    let own_position = thread / (SPLIT * QUADS) * SPLIT + part;
    let a = query_in(tile, 4u * quad);
    let b = query_in(tile, 4u * quad + 1u);
    let c = query_in(tile, 4u * quad + 2u);
    let d = query_in(tile, 4u * quad + 3u);
    let query_starts = vec4(a.index, b.index, c.index, d.index) * KEY_WIDTH;
    let seen = vec4(a.positions, b.positions, c.positions, d.positions);
    var largest = vec4(LOWEST);
    for (var turn = 0u; turn < count; turn += POSITIONS_PER_TURN) {
        let at = turn + own_position;
        if a.exists {
            let positions = first + min(at - part + vec4(0u, 1u, 2u, 3u), vec4(count - 1u));
            let key_starts = (positions * arguments.key_heads + last.key_head) * KEY_WIDTH;
            split_scores[thread] = score_block(query_starts, key_starts, part);
        }
        workgroupBarrier();
        var sums = vec4f();
        for (var other = 0u; other < SPLIT; other++) { sums += split_scores[thread - part + other][part]; }
        let visible = select(vec4(LOWEST), sums * arguments.scale, vec4(first + at) < seen);
        tile_shares[at * QUADS + quad] = visible;
        largest = max(largest, visible);
        workgroupBarrier();
    }

    // Softmax. A query that sees none of this block gets shares that mean nothing, and that are never merged.
    partial_sums[own_position * QUADS + quad] = largest;
    workgroupBarrier();
    for (var other = 0u; other < POSITIONS_PER_TURN; other++) { largest = max(largest, partial_sums[other * QUADS + quad]); }
    workgroupBarrier();
    var totals = vec4f();
    for (var at = own_position; at < count; at += POSITIONS_PER_TURN) {
        let share = exp(max(tile_shares[at * QUADS + quad] - largest, vec4(-200.0)));
        tile_shares[at * QUADS + quad] = share;
        totals += share;
    }
    partial_sums[own_position * QUADS + quad] = totals;
    workgroupBarrier();
    if own_position < 4u && query_in(tile, 4u * quad + own_position).exists {
        var total = 0.0;
        for (var other = 0u; other < POSITIONS_PER_TURN; other++) { total += partial_sums[other * QUADS + quad][own_position]; }
        let start = start_of_partial(tile, 4u * quad + own_position, block);
        set_partials(start + VALUE_WIDTH, largest[own_position]);
        set_partials(start + VALUE_WIDTH + 1u, total);
    }

    // Outputs: four channels of a quad of queries at a time.
    let channel_quads = VALUE_WIDTH / 4u;
    for (var item = thread; item < divide_up(arguments.tile_size, 4u) * channel_quads; item += THREADS) {
        let item_quad = item / channel_quads;
        let channel = item % channel_quads * 4u;
        let start = start_of_value(first, last.key_head) + channel;
        let stride = start_of_value(1u, 0u);
        var sums = mat4x4f();
        var at = 0u;
        for (; at + 4u <= count; at += 4u) {
            let loaded = mat4x4f(
                values_quad(start + at * stride, 4u), values_quad(start + (at + 1u) * stride, 4u),
                values_quad(start + (at + 2u) * stride, 4u), values_quad(start + (at + 3u) * stride, 4u));
            let index = at * QUADS + item_quad;
            sums = add_values(add_values(sums, tile_shares[index], loaded[0]), tile_shares[index + QUADS], loaded[1]);
            sums = add_values(sums, tile_shares[index + 2u * QUADS], loaded[2]);
            sums = add_values(sums, tile_shares[index + 3u * QUADS], loaded[3]);
        }
        for (; at < count; at++) {
            sums = add_values(sums, tile_shares[at * QUADS + item_quad], values_quad(start + at * stride, 4u));
        }
        store_outputs(tile, 4u * item_quad, block, channel, sums[0]);
        store_outputs(tile, 4u * item_quad + 1u, block, channel, sums[1]);
        store_outputs(tile, 4u * item_quad + 2u, block, channel, sums[2]);
        store_outputs(tile, 4u * item_quad + 3u, block, channel, sums[3]);
    }
}

fn store_outputs(tile: u32, slot: u32, block: u32, channel: u32, outputs: vec4f) {
    if slot >= arguments.tile_size { return; }
    let start = start_of_partial(tile, slot, block) + channel;
    for (var at = 0u; at < 4u; at++) { set_partials(start + at, outputs[at]); }
}
