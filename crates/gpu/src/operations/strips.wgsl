// What the kernels of a fused product share: a workgroup's tile of VECTORS vectors by ROWS rows, and its endings.
//
// The tile is cut into strips of STRIP vectors. In each strip a thread owns four quads of one vector: those that are
// its lanes in the reference's sum along a head.

const STRIP = THREADS / 8u;
const STRIPS = VECTORS / STRIP;
// `floats` holds a strip. The padding spreads its lines over the banks.
const STRIP_STRIDE = ROWS + 8u;
const FLOATS = STRIP * STRIP_STRIDE;

// See `Ending`.
const STORE = 0u;
const SCALE = 1u;
const ACCUMULATE = 2u;
const SWIGLU = 3u;
const GATE = 4u;

alias Totals = array<mat4x4f, STRIPS>;

// The first vector and row of a tile. Neighbours share their weights, and a band's vectors stay in the cache meanwhile.
fn corner_of(workgroup: u32) -> vec2u {
    let band_tiles = arguments.band * divide_up(arguments.rows, ROWS);
    let first = workgroup / band_tiles * arguments.band;
    let height = min(arguments.band, divide_up(arguments.vectors, VECTORS) - first);
    let tile = workgroup % band_tiles;
    return vec2((first + tile % height) * VECTORS, tile / height * ROWS);
}

fn own_vector(corner: vec2u, strip: u32, thread: u32) -> u32 {
    return corner.x + strip * STRIP + thread / LANE_THREADS;
}

// Where in the tile one of a thread's quads starts.
fn own_row(quad: u32, thread: u32) -> u32 {
    return (quad * LANE_THREADS + thread % LANE_THREADS) * 4u;
}

fn start_of_line(thread: u32) -> u32 {
    return thread / LANE_THREADS * STRIP_STRIDE;
}

fn scale_of_span(vector: u32, span: u32) -> f32 {
    let spans = divide_up(arguments.columns, arguments.span);
    return vector_scales(min(vector, arguments.vectors - 1u) * spans + span);
}

// Rows past the end repeat the last quad.
fn row_of_quad(corner: vec2u, quad: u32, thread: u32) -> u32 {
    return min(corner.y + own_row(quad, thread), arguments.rows - 4u);
}

var<workgroup> staged_scales: array<vec4f, ROWS / 4u>;

// The scales of a thread's quads of rows, which are read once for the whole workgroup. Every thread must call it.
fn scales_of_rows(corner: vec2u, thread: u32) -> mat4x4f {
    var quads = mat4x4f(vec4(1.0), vec4(1.0), vec4(1.0), vec4(1.0));
    if IS_BF16 { return quads; }
    if thread < ROWS / 4u {
        let row = min(corner.y + 4u * thread, arguments.rows - 4u);
        staged_scales[thread] = vec4(row_scale(row), row_scale(row + 1u), row_scale(row + 2u), row_scale(row + 3u));
    }
    workgroupBarrier();
    @unroll for (var quad = 0u; quad < 4u; quad++) {
        quads[quad] = staged_scales[own_row(quad, thread) / 4u];
    }
    return quads;
}

fn end_in_output(own: mat4x4f, corner: vec2u, vector: u32, thread: u32) {
    if vector >= arguments.vectors { return; }
    let start = vector * arguments.output_width + arguments.first_row;
    var entry = 0u;
    if arguments.entries > 1u { entry = min(choices(vector), arguments.entries - 1u); }
    // All loads are under way before the first store.
    var old: mat4x4f;
    if arguments.ending >= ACCUMULATE {
        @unroll for (var quad = 0u; quad < 4u; quad++) {
            old[quad] = output_quad(start + row_of_quad(corner, quad, thread));
        }
    }
    @unroll for (var quad = 0u; quad < 4u; quad++) {
        let row = corner.y + own_row(quad, thread);
        if row < arguments.rows {
            let first_gate = entry * arguments.output_width + arguments.first_row + row;
            set_output_quad(start + row, ended(old[quad], own[quad], first_gate));
        }
    }
}

fn ended(old: vec4f, fresh: vec4f, first_gate: u32) -> vec4f {
    switch arguments.ending {
        case SCALE: { return arguments.factor * fresh; }
        case ACCUMULATE: { return old + fresh; }
        case SWIGLU: { return vec4(silu(old.x), silu(old.y), silu(old.z), silu(old.w)) * fresh; }
        case GATE: { return fma(gates_quad(first_gate, 4u), fresh, old); }
        default: { return fresh; }
    }
}

// Every thread must call it.
fn normalise_head(own: mat4x4f, is_query: bool, thread: u32) -> mat4x4f {
    var squares = vec4f();
    @unroll for (var quad = 0u; quad < 4u; quad++) {
        squares = fma(own[quad], own[quad], squares);
    }
    workgroupBarrier();
    set_floats_quad(start_of_line(thread) + own_row(0u, thread), squares);
    workgroupBarrier();
    var lanes: array<vec4f, LANE_THREADS>;
    @unroll for (var lane = 0u; lane < LANE_THREADS; lane++) {
        lanes[lane] = floats_quad(start_of_line(thread) + 4u * lane);
    }
    var normalised = own * inverse_rms(sum_of_lanes(lanes), ROWS, arguments.epsilon);
    if arguments.weighted == 0u { return normalised; }
    @unroll for (var quad = 0u; quad < 4u; quad++) {
        let row = own_row(quad, thread);
        normalised[quad] *= select(key_gain_quad(row, 4u), query_gain_quad(row, 4u), is_query);
    }
    return normalised;
}

// Every thread must call it.
fn turn_head(own: mat4x4f, vector: u32, thread: u32) -> mat4x4f {
    let pairs = arguments.pairs;
    workgroupBarrier();
    @unroll for (var quad = 0u; quad < 4u; quad++) {
        set_floats_quad(start_of_line(thread) + own_row(quad, thread), own[quad]);
    }
    workgroupBarrier();
    var turned = own;
    @unroll for (var quad = 0u; quad < 4u; quad++) {
        let row = own_row(quad, thread);
        if row < 2u * pairs {
            let is_real = row < pairs;
            let pair = select(row - pairs, row, is_real);
            let other = floats_quad(start_of_line(thread) + select(pair, pair + pairs, is_real));
            let angle = 2u * pairs * min(vector, arguments.vectors - 1u) + pair;
            let sines = angles_quad(angle + pairs, 4u);
            turned[quad] = own[quad] * angles_quad(angle, 4u) + other * select(sines, -sines, is_real);
        }
    }
    return turned;
}

// The tile is one head. Where there are three parts, queries, keys and values take turns.
fn end_in_heads(projected: mat4x4f, corner: vec2u, vector: u32, thread: u32) {
    let index = (arguments.first_row + corner.y) / ROWS;
    let part = index % arguments.parts;
    var head = projected;
    if part < 2u && arguments.normalised != 0u { head = normalise_head(head, part == 0u, thread); }
    if part < 2u && arguments.pairs > 0u { head = turn_head(head, vector, thread); }
    if vector >= arguments.vectors { return; }
    @unroll for (var quad = 0u; quad < 4u; quad++) {
        let at = vector * arguments.output_width + index / arguments.parts * ROWS + own_row(quad, thread);
        switch part {
            case 0u: { set_output_quad(at, head[quad]); }
            case 1u: { set_keys_quad(at, head[quad]); }
            default: { set_values_quad(at, head[quad]); }
        }
    }
}

// Ends a tile whose totals lack only the rows' scales. Every thread must call it.
fn finish(totals: ptr<function, Totals>, corner: vec2u, thread: u32) {
    let row_scales = scales_of_rows(corner, thread);
    for (var strip = 0u; strip < STRIPS; strip++) {
        // Indexing by a variable would move all totals out of the registers.
        var finished: mat4x4f;
        @unroll for (var index = 0u; index < STRIPS; index++) {
            if index == strip { finished = totals[index]; }
        }
        @unroll for (var quad = 0u; quad < 4u; quad++) {
            finished[quad] = settled(finished[quad] * row_scales[quad]);
            if arguments.biased != 0u {
                finished[quad] += bias_quad(arguments.first_row + row_of_quad(corner, quad, thread), 4u);
            }
        }
        let vector = own_vector(corner, strip, thread);
        if HEADS {
            end_in_heads(finished, corner, vector, thread);
        } else {
            end_in_output(finished, corner, vector, thread);
        }
    }
}
