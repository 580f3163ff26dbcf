// The product in int8 by packed dot products, which every device has.

// `chunks` is [chunk][vectors, then rows]. The padding spreads a line's chunks over the banks.
const CHUNK_STRIDE = VECTORS + ROWS + 8u / CHUNKS;

var<workgroup> chunks: array<vec4u, CHUNKS * CHUNK_STRIDE>;
var<workgroup> floats: array<vec4f, FLOATS / 4u>;

fn floats_quad(index: u32) -> vec4f {
    return floats[index / 4u];
}

fn set_floats_quad(index: u32, quad: vec4f) {
    floats[index / 4u] = quad;
}

fn vector_in_line(line: u32) -> u32 {
    return line;
}

// The first rows of all quads come first, then the second ones, so that neighbouring threads read neighbouring lines.
fn row_in_line(line: u32) -> u32 {
    return line % (ROWS / 4u) * 4u + line / (ROWS / 4u);
}

fn stage(loaded: Loaded, column: u32, thread: u32) {
    let start = thread % CHUNKS * CHUNK_STRIDE + thread / CHUNKS;
    @unroll for (var index = 0u; index < VECTOR_LOADS; index++) {
        chunks[start + index * LINES] = within_columns(loaded.vectors[index], column, thread);
    }
    @unroll for (var index = 0u; index < ROW_LOADS; index++) {
        chunks[start + VECTORS + index * LINES] = loaded.rows[index];
    }
}

fn add_dots(sum: i32, left: vec4u, right: vec4u) -> i32 {
    let half_way = sum + dot4I8Packed(left.x, right.x) + dot4I8Packed(left.y, right.y);
    return half_way + dot4I8Packed(left.z, right.z) + dot4I8Packed(left.w, right.w);
}

fn multiply_chunks(sums: ptr<function, IntegerSums>, start: u32, thread: u32) {
    var vectors: array<vec4u, STRIPS>;
    @unroll for (var strip = 0u; strip < STRIPS; strip++) {
        vectors[strip] = chunks[start + own_vector(vec2u(), strip, thread)];
    }
    @unroll for (var quad = 0u; quad < 4u; quad++) {
        @unroll for (var offset = 0u; offset < 4u; offset++) {
            let row = chunks[start + VECTORS + offset * (ROWS / 4u) + own_row(quad, thread) / 4u];
            @unroll for (var strip = 0u; strip < STRIPS; strip++) {
                sums[strip][quad][offset] = add_dots(sums[strip][quad][offset], vectors[strip], row);
            }
        }
    }
}

fn quantised_dots(workgroup: u32, thread: u32) {
    let corner = corner_of(workgroup);
    let sources = find_sources(corner, thread);
    var totals: Totals;
    var sums: IntegerSums;
    var loaded = load(sources, 0u, thread);
    for (var column = 0u; column < arguments.columns; column += DEPTH) {
        workgroupBarrier();
        stage(loaded, column, thread);
        workgroupBarrier();
        let next = column + DEPTH;
        loaded = load(sources, next, thread);
        for (var chunk = 0u; chunk < CHUNKS; chunk++) { multiply_chunks(&sums, chunk * CHUNK_STRIDE, thread); }
        if SPANNED && next % arguments.span == 0u && next < arguments.columns {
            close_span(&totals, &sums, column / arguments.span, corner, thread);
        }
    }
    close_span(&totals, &sums, (arguments.columns - 1u) / arguments.span, corner, thread);
    finish(&totals, corner, thread);
}
