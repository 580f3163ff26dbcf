// How both kernels in int8 load their operands, DEPTH columns at a time, and add up their sums.
//
// A thread loads a chunk of 16 codes from every LINES-th line. A kernel says which vector and row a line holds.

const CHUNKS = DEPTH / 16u;
const LINES = THREADS / CHUNKS;
const VECTOR_LOADS = VECTORS / LINES;
const ROW_LOADS = ROWS / LINES;

// The word at which each of a thread's vectors starts, and the byte for each of its rows.
struct Sources { vectors: array<u32, VECTOR_LOADS>, rows: array<u32, ROW_LOADS> }
struct Loaded { vectors: array<vec4u, VECTOR_LOADS>, rows: array<vec4u, ROW_LOADS> }

alias IntegerSums = array<array<vec4i, 4>, STRIPS>;

// Lines past the end repeat the last one.
fn find_sources(corner: vec2u, thread: u32) -> Sources {
    var sources: Sources;
    @unroll for (var index = 0u; index < VECTOR_LOADS; index++) {
        let vector = corner.x + vector_in_line(index * LINES + thread / CHUNKS);
        sources.vectors[index] = min(vector, arguments.vectors - 1u) * arguments.input_width;
    }
    @unroll for (var index = 0u; index < ROW_LOADS; index++) {
        let row = corner.y + row_in_line(index * LINES + thread / CHUNKS);
        sources.rows[index] = arguments.codes_start + min(row, arguments.rows - 1u) * arguments.columns;
    }
    return sources;
}

// Chunks past the last column repeat the last one, since under a condition the loads would be waited for at once.
fn load(sources: Sources, first: u32, thread: u32) -> Loaded {
    let column = min(first + thread % CHUNKS * 16u, arguments.columns - 16u);
    var loaded: Loaded;
    @unroll for (var index = 0u; index < VECTOR_LOADS; index++) {
        loaded.vectors[index] = input_chunk(sources.vectors[index] + column / 4u);
    }
    @unroll for (var index = 0u; index < ROW_LOADS; index++) {
        loaded.rows[index] = code_chunk(sources.rows[index] + column);
    }
    return loaded;
}

// A loaded chunk of a vector, or zeros for one that was repeated.
fn within_columns(chunk: vec4u, first: u32, thread: u32) -> vec4u {
    return select(vec4u(), chunk, first + thread % CHUNKS * 16u < arguments.columns);
}

// Adds a span's finished sums to the totals, and clears them.
fn close_span(totals: ptr<function, Totals>, sums: ptr<function, IntegerSums>, span: u32, corner: vec2u, thread: u32) {
    @unroll for (var strip = 0u; strip < STRIPS; strip++) {
        let scale = vec4(scale_of_span(own_vector(corner, strip, thread), span));
        @unroll for (var quad = 0u; quad < 4u; quad++) {
            totals[strip][quad] += settled(vec4f(sums[strip][quad]) * scale);
            sums[strip][quad] = vec4i();
        }
    }
}
