// Attention with cooperative matrices, QUERIES queries by KEYS positions at a time.
//
// A turn has three stages. The subgroups multiply queries and keys into `floats`; the threads turn those scores into
// shares in `halves`; and the subgroups multiply the shares by the values, each for its own channels.
//
// WGSL cannot scale the rows of a cooperative matrix, so a query's level does not follow its largest score. It stays
// until a share would overflow FP16. Only then are the sums merged into the output, the levels raised and the turn
// taken again.

const QUERIES = SUBGROUPS * TILE;
const KEYS = 32u;
const KEY_TILES = KEYS / TILE;
const CHANNEL_TILES = PADDED / TILE;
// A subgroup has a quarter of the scores, and the outputs of all queries in a quarter of the channels.
const SCORE_DOWN = QUERIES / TILE / 2u;
const SCORE_ACROSS = KEY_TILES / 2u;
const OUTPUT_DOWN = QUERIES / TILE;
const OUTPUT_ACROSS = CHANNEL_TILES / SUBGROUPS;
// `floats` and `halves` are [QUERIES][STRIDE]. The padding spreads the lines over the banks.
const STRIDE = KEYS + 8u;
const FLOATS = QUERIES * STRIDE;
const HALVES = QUERIES * STRIDE;
// The threads that share a query, and the quads of a line that each takes.
const TEAM = THREADS / QUERIES;
const LINE_QUADS = KEYS / 4u / TEAM;
// The parts in which a head's channels pass through lines of KEYS values.
const PARTS = PADDED / KEYS;

// The logarithms of the largest share when a level is set, and of the largest that is allowed. Small shares keep their
// precision the better, the larger the first is.
const FIRST_SHARE = 5.0;
const LARGEST_SHARE = 15.0;

// These are passed by pointer, since a copy would take them out of the registers.
alias QueryTiles = array<array<Left, DEPTH_TILES>, SCORE_DOWN>;
alias KeyTiles = array<array<Right, DEPTH_TILES>, SCORE_ACROSS>;
alias ValueTiles = array<array<Right, KEY_TILES>, OUTPUT_ACROSS>;
alias OutputTiles = array<array<Sums, OUTPUT_ACROSS>, OUTPUT_DOWN>;

// The last attempt at a turn in which a share was too large.
var<workgroup> overflowed: u32;
var<workgroup> found: array<f32, THREADS>;

// The largest and the sum of what a query's threads have found. Every thread must call it.
fn gather(own: f32, thread: u32) -> vec2f {
    workgroupBarrier();
    found[thread] = own;
    workgroupBarrier();
    var gathered = vec2(LOWEST, 0.0);
    @unroll for (var member = 0u; member < TEAM; member++) {
        let other = found[thread / TEAM * TEAM + member];
        gathered = vec2(max(gathered.x, other), gathered.y + other);
    }
    return gathered;
}

// Where in its line one of a thread's quads starts.
fn column_of(quad: u32, thread: u32) -> u32 {
    return (quad * TEAM + thread % TEAM) * 4u;
}

// The first tile of a subgroup's scores.
fn score_corner(thread: u32) -> vec2u {
    return vec2(thread / SUBGROUP / 2u * SCORE_DOWN, thread / SUBGROUP % 2u * SCORE_ACROSS);
}

// The number of one of a subgroup's tiles of channels.
fn channel_tile_of(across: u32, thread: u32) -> u32 {
    return thread / SUBGROUP * OUTPUT_ACROSS + across;
}

fn start_of_tile(down: u32, across: u32) -> u32 {
    return (down * STRIDE + across) * TILE;
}

// See `flash_packing.wgsl`.
fn load_packed(head: u32, position_tile: u32, channel_tile: u32) -> Right {
    let tile = (head * arguments.blocks * (BLOCK / TILE) + position_tile) * CHANNEL_TILES + channel_tile;
    return coopLoad<Right>(&packed[tile * TILE * TILE], TILE);
}

// The scores' factor goes into the queries, so that what is left of it is a power of two, which rounds nothing.
fn weighted_query(index: u32, channel: u32) -> vec4f {
    if channel >= WIDTH { return vec4f(); }
    return query_quad(index * WIDTH + channel, 4u) * arguments.factor;
}

fn scale_of_query(index: u32, thread: u32) -> f32 {
    var magnitude = 0u;
    for (var channel = column_of(0u, thread); channel < WIDTH; channel += 4u * TEAM) {
        magnitude = max(magnitude, magnitude_of(weighted_query(index, channel)));
    }
    return gather(scale_for(magnitude), thread).x;
}

fn load_queries(tiles: ptr<function, QueryTiles>, index: u32, scale: f32, thread: u32) {
    @unroll for (var part = 0u; part < PARTS; part++) {
        workgroupBarrier();
        @unroll for (var quad = 0u; quad < LINE_QUADS; quad++) {
            let column = column_of(quad, thread);
            let scaled = weighted_query(index, part * KEYS + column) * inverse_of(scale);
            set_halves(thread / TEAM * STRIDE + column, vec4<f16>(scaled));
        }
        workgroupBarrier();
        @unroll for (var down = 0u; down < SCORE_DOWN; down++) {
            @unroll for (var depth = 0u; depth < DEPTH_TILES; depth++) {
                if depth / KEY_TILES == part {
                    let start = start_of_tile(score_corner(thread).x + down, depth % KEY_TILES);
                    tiles[down][depth] = load_left(start, STRIDE);
                }
            }
        }
    }
}

// A turn past the last block repeats the last one.
fn load_keys(tiles: ptr<function, KeyTiles>, head: u32, first: u32, thread: u32) {
    let first_tile = min(first, arguments.blocks * BLOCK - KEYS) / TILE + score_corner(thread).y;
    @unroll for (var across = 0u; across < SCORE_ACROSS; across++) {
        @unroll for (var depth = 0u; depth < DEPTH_TILES; depth++) {
            tiles[across][depth] = load_packed(head, first_tile + across, depth);
        }
    }
}

fn load_values(tiles: ptr<function, ValueTiles>, head: u32, first: u32, thread: u32) {
    @unroll for (var across = 0u; across < OUTPUT_ACROSS; across++) {
        @unroll for (var depth = 0u; depth < KEY_TILES; depth++) {
            tiles[across][depth] = load_packed(head, first / TILE + depth, channel_tile_of(across, thread));
        }
    }
}

fn store_products(queries: ptr<function, QueryTiles>, keys: ptr<function, KeyTiles>, thread: u32) {
    let corner = score_corner(thread);
    var sums: array<array<Sums, SCORE_ACROSS>, SCORE_DOWN>;
    @unroll for (var depth = 0u; depth < DEPTH_TILES; depth++) {
        @unroll for (var across = 0u; across < SCORE_ACROSS; across++) {
            @unroll for (var down = 0u; down < SCORE_DOWN; down++) {
                sums[down][across] = coopMultiplyAdd(queries[down][depth], keys[across][depth], sums[down][across]);
            }
        }
    }
    @unroll for (var down = 0u; down < SCORE_DOWN; down++) {
        @unroll for (var across = 0u; across < SCORE_ACROSS; across++) {
            store_sums(start_of_tile(corner.x + down, corner.y + across), STRIDE, sums[down][across]);
        }
    }
}

// Turns a thread's products into shares, of which the first `seen` of the line count. Returns their largest score, and
// the sum of the shares as they were rounded.
fn soften(factor: f32, level: f32, seen: u32, thread: u32) -> vec2f {
    var largest = vec4(LOWEST);
    var totals = vec4f();
    @unroll for (var quad = 0u; quad < LINE_QUADS; quad++) {
        let column = column_of(quad, thread);
        var scores = floats_quad(thread / TEAM * STRIDE + column) * factor;
        if seen < KEYS { scores = select(vec4(2.0 * NO_SCORE), scores, column + vec4(0u, 1u, 2u, 3u) < vec4(seen)); }
        let shares = vec4<f16>(exp2(scores - level));
        set_halves(thread / TEAM * STRIDE + column, shares);
        largest = max(largest, scores);
        totals += vec4f(shares);
    }
    return vec2(max(max(largest.x, largest.y), max(largest.z, largest.w)), dot(totals, vec4(1.0)));
}

fn add_values(sums: ptr<function, OutputTiles>, values: ptr<function, ValueTiles>) {
    @unroll for (var depth = 0u; depth < KEY_TILES; depth++) {
        @unroll for (var down = 0u; down < OUTPUT_DOWN; down++) {
            let shares = load_left(start_of_tile(down, depth), STRIDE);
            @unroll for (var across = 0u; across < OUTPUT_ACROSS; across++) {
                sums[down][across] = coopMultiplyAdd(shares, values[across][depth], sums[down][across]);
            }
        }
    }
}

// `output = kept * output + factor * sums`, for a query that exists. An output that counts for nothing may never have
// been written.
fn merge(sums: ptr<function, OutputTiles>, index: u32, exists: bool, kept: f32, factor: f32, thread: u32) {
    for (var part = 0u; part < PARTS; part++) {
        @unroll for (var across = 0u; across < OUTPUT_ACROSS; across++) {
            let tile = channel_tile_of(across, thread);
            if tile / KEY_TILES == part {
                @unroll for (var down = 0u; down < OUTPUT_DOWN; down++) {
                    store_sums(start_of_tile(down, tile % KEY_TILES), STRIDE, sums[down][across]);
                }
            }
        }
        workgroupBarrier();
        for (var column = column_of(0u, thread); column < KEYS; column += 4u * TEAM) {
            let channel = part * KEYS + column;
            if !exists || channel >= WIDTH { break; }
            var merged = factor * floats_quad(thread / TEAM * STRIDE + column);
            if kept != 0.0 { merged += kept * output_quad(index * WIDTH + channel); }
            set_output_quad(index * WIDTH + channel, merged);
        }
        workgroupBarrier();
    }
}

fn flash_cooperative(workgroup: u32, thread: u32) {
    let queries = queries_of(workgroup, QUERIES);
    if queries.positions == 0u { return; }
    let value_head = arguments.key_heads + queries.key_head;
    let row = queries.first + thread / TEAM;
    let index = index_of(queries, thread / TEAM);
    var state = load_state(index);
    if thread == 0u { overflowed = 0u; }
    let query_scale = scale_of_query(index, thread);
    var query_tiles: QueryTiles;
    load_queries(&query_tiles, index, query_scale, thread);
    let factor = query_scale * workspace(queries.key_head);

    var first = 0u;
    var attempt = 0u;
    // A turn is taken again only once, so that scores that are not finite cannot keep a workgroup here.
    var repeated = 0xffffffffu;
    while first < queries.positions {
        let start = first;
        var sums: OutputTiles;
        var total = 0.0;
        var largest = LOWEST;
        var keys: KeyTiles;
        var values: ValueTiles;
        load_keys(&keys, queries.key_head, first, thread);
        // Each load from the packed heads starts a stage before it is needed.
        for (; first < queries.positions; first += KEYS) {
            attempt++;
            store_products(&query_tiles, &keys, thread);
            workgroupBarrier();
            load_values(&values, value_head, first, thread);
            let softened = soften(factor, state.level, max(seen_by(row), first) - first, thread);
            largest = max(largest, softened.x);
            if softened.x - state.level > LARGEST_SHARE && first != repeated { overflowed = attempt; }
            workgroupBarrier();
            if overflowed == attempt { break; }
            load_keys(&keys, queries.key_head, first + KEYS, thread);
            total += softened.y;
            add_values(&sums, &values);
        }

        if first > start {
            let merged = state.total + gather(total, thread).y;
            merge(&sums, index, row < arguments.rows, state.total / merged, workspace(value_head) / merged, thread);
            state.total = merged;
        }
        let level = max(state.level, gather(largest, thread).x - FIRST_SHARE);
        state = State(level, state.total * exp2(max(state.level - level, -200.0)));
        repeated = first;
    }
    storageBarrier();
    if row < arguments.rows && thread % TEAM == 0u { store_state(index, state); }
}
