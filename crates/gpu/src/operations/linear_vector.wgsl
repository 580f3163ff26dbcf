// The matrix-vector product of decode, which runs at the rate of memory.
//
// A thread works on four rows, so that each input that it loads is used four times, and LANES threads take turns along
// those rows. Neighbouring threads read neighbouring chunks of 16 bytes.

const IN_PANELS = FORMAT == INT8 || FORMAT == INT4;
// The distance between the threads of the same rows. In a panel, a chunk holds one word of each of four rows.
const ACROSS = select(1u, PANEL / 4u, IN_PANELS);
const COLUMNS_PER_TURN = array(4u, 8u, GROUP, GROUP / 2u, GROUP / 2u, 16u)[FORMAT];

// What a thread loads for a turn: a chunk of each row, or in a panel the even or the odd words of a group.
struct Turn { a: vec4u, b: vec4u, c: vec4u, d: vec4u, scales: vec4u }

fn first_column(turn: u32) -> u32 {
    if IN_PANELS { return turn / 2u * GROUP + turn % 2u * select(8u, 4u, FORMAT == INT8); }
    return turn * COLUMNS_PER_TURN;
}

fn load_turn(place: Place, rows: vec4u, turn: u32) -> Turn {
    let column = first_column(turn);
    var loaded = Turn();
    if IN_PANELS {
        const STRIDE = 2u * 4u * PANEL;
        let row = rows.x / 4u * 4u;
        let byte = code_offset(place, row, column);
        let index = panel_scale_index(place, row, turn / 2u);
        loaded.scales = vec4(scales[index], scales[index + 1u], 0u, 0u);
        loaded.a = code_chunk(byte);
        loaded.b = code_chunk(byte + STRIDE);
        if FORMAT == INT8 {
            loaded.c = code_chunk(byte + 2u * STRIDE);
            loaded.d = code_chunk(byte + 3u * STRIDE);
        }
        return loaded;
    }
    if FORMAT == MXFP4 {
        let words = mxfp4_scale_offsets(place, rows, turn) / 4u;
        loaded.scales = vec4(scales[words.x], scales[words.y], scales[words.z], scales[words.w]);
    }
    if FORMAT == FP8 {
        loaded.scales = bitcast<vec4u>(vec4(
            fp8_scale(place, rows.x, column), fp8_scale(place, rows.y, column),
            fp8_scale(place, rows.z, column), fp8_scale(place, rows.w, column)));
    }
    loaded.a = code_chunk(code_offset(place, rows.x, column));
    loaded.b = code_chunk(code_offset(place, rows.y, column));
    loaded.c = code_chunk(code_offset(place, rows.z, column));
    loaded.d = code_chunk(code_offset(place, rows.w, column));
    return loaded;
}

// MXFP4's neighbouring threads want inputs that lie a group apart, and so in the same banks of a cache. Here the first
// STAGED_GROUPS groups have a quad of padding each.
var<workgroup> staged: array<vec4f, STAGED_GROUPS * (GROUP / 4u + 1u) + 1u>;

fn stage_inputs(start: u32, thread: u32) {
    for (var quad = thread; quad < STAGED_GROUPS * GROUP / 4u; quad += THREADS) {
        staged[quad + quad / (GROUP / 4u)] = input_quad(start + 4u * quad, 4u);
    }
    workgroupBarrier();
}

// Eight inputs from `at`, which is an index into `staged` where that is used.
fn add_octets(sums: vec4f, a: mat2x4f, b: mat2x4f, c: mat2x4f, d: mat2x4f, at: u32) -> vec4f {
    let low = add_products(sums, mat4x4f(a[0], b[0], c[0], d[0]), inputs_at(at));
    return add_products(low, mat4x4f(a[1], b[1], c[1], d[1]), inputs_at(at + 4u));
}

fn inputs_at(at: u32) -> vec4f {
    if STAGED_GROUPS > 0u { return staged[at / 4u]; }
    return input_quad(at, 4u);
}

fn add_mxfp4(sums: vec4f, words: vec4u, at: u32) -> vec4f {
    return add_octets(sums, from_mxfp4(words.x), from_mxfp4(words.y), from_mxfp4(words.z), from_mxfp4(words.w), at);
}

fn add_int8(sums: vec4f, words: vec4u, at: u32) -> vec4f {
    let quads = mat4x4f(from_int8(words.x), from_int8(words.y), from_int8(words.z), from_int8(words.w));
    return add_products(sums, quads, input_quad(at, 4u));
}

fn add_fp8(sums: vec4f, words: vec4u, at: u32) -> vec4f {
    let quads = mat4x4f(from_fp8(words.x), from_fp8(words.y), from_fp8(words.z), from_fp8(words.w));
    return add_products(sums, quads, input_quad(at, 4u));
}

fn add_int4(sums: vec4f, words: vec4u, at: u32) -> vec4f {
    return add_octets(sums, from_int4(words.x), from_int4(words.y), from_int4(words.z), from_int4(words.w), at);
}

fn add_turn(sums: vec4f, loaded: Turn, place: Place, rows: vec4u, turn: u32, start: u32) -> vec4f {
    let at = select(start + first_column(turn), turn * (GROUP + 4u), STAGED_GROUPS > 0u);
    let a = loaded.a;
    let b = loaded.b;
    let c = loaded.c;
    let d = loaded.d;
    if FORMAT == F32 {
        let quads = mat4x4f(bitcast<vec4f>(a), bitcast<vec4f>(b), bitcast<vec4f>(c), bitcast<vec4f>(d));
        return add_products(sums, quads, input_quad(at, 4u));
    }
    if FORMAT == BF16 { return add_octets(sums, from_bf16(a), from_bf16(b), from_bf16(c), from_bf16(d), at); }
    if FORMAT == MXFP4 {
        var unscaled = add_mxfp4(vec4f(), vec4(a.x, b.x, c.x, d.x), at);
        unscaled = add_mxfp4(unscaled, vec4(a.y, b.y, c.y, d.y), at + 8u);
        unscaled = add_mxfp4(unscaled, vec4(a.z, b.z, c.z, d.z), at + 16u);
        unscaled = add_mxfp4(unscaled, vec4(a.w, b.w, c.w, d.w), at + 24u);
        return fma(unscaled * MXFP4_FACTOR, mxfp4_scales(loaded.scales, mxfp4_scale_offsets(place, rows, turn)), sums);
    }
    if FORMAT == FP8 {
        var unscaled = add_fp8(vec4f(), vec4(a.x, b.x, c.x, d.x), at);
        unscaled = add_fp8(unscaled, vec4(a.y, b.y, c.y, d.y), at + 4u);
        unscaled = add_fp8(unscaled, vec4(a.z, b.z, c.z, d.z), at + 8u);
        unscaled = add_fp8(unscaled, vec4(a.w, b.w, c.w, d.w), at + 12u);
        return fma(unscaled, bitcast<vec4f>(loaded.scales), sums);
    }
    let factors = vec4(from_bf16_pair(loaded.scales.x), from_bf16_pair(loaded.scales.y));
    if FORMAT == INT4 { return fma(add_int4(add_int4(vec4f(), a, at), b, at + 16u), factors, sums); }
    let half_way = add_int8(add_int8(vec4f(), a, at), b, at + 8u);
    return fma(add_int8(add_int8(half_way, c, at + 16u), d, at + 24u), factors, sums);
}

fn linear_vector(workgroup: u32, thread: u32) {
    // Workgroups that read the same rows are neighbours, so that all but one find them in the cache.
    var vector = workgroup % arguments.singles;
    if arguments.is_sorted != 0u { vector = sorted(arguments.first_single + vector); }
    if vector == ABSENT { return; }
    let place = place_for(vector);
    if place.codes == ABSENT { return; }
    let lane = thread / ACROSS % LANES;
    let quad = workgroup / arguments.singles * (THREADS / LANES) + thread / (ACROSS * LANES) * ACROSS + thread % ACROSS;
    let last_row = arguments.rows - 1u;
    let rows = min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(last_row));
    let start = start_of_input(vector);

    // A turn's loads come at the end of the turn before, where a compiler cannot put some off until they are needed.
    let turns = arguments.columns / COLUMNS_PER_TURN;
    var sums = vec4f();
    var loaded = load_turn(place, rows, min(lane, turns - 1u));
    if STAGED_GROUPS > 0u { stage_inputs(start, thread); }
    for (var turn = lane; turn < turns; turn += LANES) {
        sums = add_turn(sums, loaded, place, rows, turn, start);
        if turn + LANES < turns { loaded = load_turn(place, rows, turn + LANES); }
    }

    // The first eight lanes gather the others' sums; then each of the first four finishes one row.
    partial_sums[thread] = sums;
    workgroupBarrier();
    if LANES > 8u {
        if lane < 8u {
            for (var other = 8u; other < LANES; other += 8u) { sums += partial_sums[thread + other * ACROSS]; }
            partial_sums[thread] = sums;
        }
        workgroupBarrier();
    }
    if lane < 4u {
        var sum = 0.0;
        for (var other = 0u; other < min(LANES, 8u); other++) {
            sum += partial_sums[thread + (other - lane) * ACROSS][lane];
        }
        emit(vector, 4u * quad + lane, sum);
    }
}
