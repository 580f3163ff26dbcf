// The matrix-matrix product of prefill: 128 rows by TILE vectors in a workgroup, a group of columns at a time.
//
// The threads decode weights into workgroup memory, and then each keeps the sums of 8 rows by TILE / 8 vectors.

const ROW_QUADS = THREADS / 4u;
const SLOT_QUADS = TILE / 4u;
// The distances between a thread's two quads of rows, and between its quads of vectors.
const LOWER = ROW_QUADS / 2u;
const RIGHT = 8u;

var<workgroup> tile_weights: array<vec4f, GROUP * ROW_QUADS>; // [column, row]
var<workgroup> tile_inputs: array<vec4f, GROUP * SLOT_QUADS>; // [column, slot]

// The vector in a slot of a tile, or ABSENT. The slots that are filled come first.
fn vector_in(tile: u32, slot: u32) -> u32 {
    if arguments.is_sorted != 0u { return sorted(tile * TILE + slot); }
    let vector = (tile / arguments.matrices * TILE + slot) * arguments.matrices + tile % arguments.matrices;
    return select(ABSENT, vector, vector < arguments.vectors);
}

// An empty slot reads the first input, and its sums go nowhere.
fn start_of_slot(tile: u32, slot: u32) -> u32 {
    let vector = vector_in(tile, slot);
    return select(start_of_input(vector), 0u, vector == ABSENT);
}

fn stage_weights(first: u32, rows: mat4x4f) {
    let columns = transpose(rows);
    tile_weights[first] = columns[0];
    tile_weights[first + ROW_QUADS] = columns[1];
    tile_weights[first + 2u * ROW_QUADS] = columns[2];
    tile_weights[first + 3u * ROW_QUADS] = columns[3];
}

fn stage_inputs(first: u32, vectors: mat4x4f) {
    let columns = transpose(vectors);
    tile_inputs[first] = columns[0];
    tile_inputs[first + SLOT_QUADS] = columns[1];
    tile_inputs[first + 2u * SLOT_QUADS] = columns[2];
    tile_inputs[first + 3u * SLOT_QUADS] = columns[3];
}

// A thread's share of a group of columns: four rows by eight columns, and four vectors by four columns.
struct Share { low: mat4x4f, high: mat4x4f, inputs: mat4x4f }

// Columns past the end repeat the last ones, and are never multiplied.
fn load_share(place: Place, rows: vec4u, starts: vec4u, column: u32, thread: u32) -> Share {
    let octet = min(column + thread / ROW_QUADS * 8u, arguments.columns - 8u);
    let a = weight_octet(place, rows.x, octet);
    let b = weight_octet(place, rows.y, octet);
    let c = weight_octet(place, rows.z, octet);
    let d = weight_octet(place, rows.w, octet);
    let at = starts + min(column + thread / SLOT_QUADS % 8u * 4u, arguments.columns - 4u);
    let inputs = mat4x4f(input_quad(at.x, 4u), input_quad(at.y, 4u), input_quad(at.z, 4u), input_quad(at.w, 4u));
    return Share(mat4x4f(a[0], b[0], c[0], d[0]), mat4x4f(a[1], b[1], c[1], d[1]), inputs);
}

fn linear_tiled(workgroup: u32, thread: u32) {
    let tile = workgroup % arguments.tiles;
    let first_row = workgroup / arguments.tiles * THREADS;
    let first_vector = vector_in(tile, 0u);
    if first_vector == ABSENT { return; }
    let place = place_for(first_vector);
    if place.codes == ABSENT { return; }
    let rows = min(first_row + thread % ROW_QUADS * 4u + vec4(0u, 1u, 2u, 3u), vec4(arguments.rows - 1u));
    let slot = thread % SLOT_QUADS * 4u;
    let starts = vec4(
        start_of_slot(tile, slot), start_of_slot(tile, slot + 1u),
        start_of_slot(tile, slot + 2u), start_of_slot(tile, slot + 3u));
    let own_rows = thread % LOWER;
    let own_slots = thread / LOWER;

    // Each is [vector, row].
    var upper_left = mat4x4f();
    var lower_left = mat4x4f();
    var upper_right = mat4x4f();
    var lower_right = mat4x4f();
    var share = load_share(place, rows, starts, 0u, thread);
    for (var column = 0u; column < arguments.columns; column += GROUP) {
        workgroupBarrier();
        let first = thread / ROW_QUADS * 8u * ROW_QUADS + thread % ROW_QUADS;
        stage_weights(first, share.low);
        stage_weights(first + 4u * ROW_QUADS, share.high);
        if thread < 8u * SLOT_QUADS {
            stage_inputs(thread / SLOT_QUADS * 4u * SLOT_QUADS + thread % SLOT_QUADS, share.inputs);
        }
        workgroupBarrier();
        if column + GROUP < arguments.columns { share = load_share(place, rows, starts, column + GROUP, thread); }
        for (var octet = 0u; octet < min(GROUP, arguments.columns - column); octet += 8u) {
            for (var offset = 0u; offset < 8u; offset++) {
                let at = octet + offset;
                let upper = tile_weights[at * ROW_QUADS + own_rows];
                let lower = tile_weights[at * ROW_QUADS + own_rows + LOWER];
                let left = tile_inputs[at * SLOT_QUADS + own_slots];
                upper_left = add_outer_product(upper_left, upper, left);
                lower_left = add_outer_product(lower_left, lower, left);
                if SLOT_QUADS > RIGHT {
                    let right = tile_inputs[at * SLOT_QUADS + own_slots + RIGHT];
                    upper_right = add_outer_product(upper_right, upper, right);
                    lower_right = add_outer_product(lower_right, lower, right);
                }
            }
        }
    }

    // The sums move to an array only now, since one that is indexed by a variable may not stay in registers.
    var sums = array(upper_left, lower_left, upper_right, lower_right);
    for (var index = 0u; index < TILE / 4u; index++) {
        let block = index / 4u;
        let vector = vector_in(tile, (own_slots + block / 2u * RIGHT) * 4u + index % 4u);
        let row = first_row + (own_rows + block % 2u * LOWER) * 4u;
        if vector == ABSENT { continue; }
        for (var offset = 0u; offset < 4u; offset++) { emit(vector, row + offset, sums[block][index % 4u][offset]); }
    }
}
