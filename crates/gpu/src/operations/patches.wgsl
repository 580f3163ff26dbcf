// A product of few columns, where staging and storing cost as much as multiplying. A workgroup stages ROWS whole rows
// once, with one barrier. Each thread then keeps the sums of 8 vectors by 8 rows, and stores them in quads.

const ROW_QUADS = ROWS / 4u;
// The distance between a thread's two quads of rows.
const RIGHT = ROW_QUADS / 2u;

var<workgroup> staged: array<vec4f, COLUMNS * ROW_QUADS>; // [column, row]

fn stage(first: u32, rows: mat4x4f) {
    let columns = transpose(rows);
    staged[first] = columns[0];
    staged[first + ROW_QUADS] = columns[1];
    staged[first + 2u * ROW_QUADS] = columns[2];
    staged[first + 3u * ROW_QUADS] = columns[3];
}

fn four_columns(first: u32) -> mat4x4f {
    return mat4x4f(
        staged[first], staged[first + ROW_QUADS], staged[first + 2u * ROW_QUADS], staged[first + 3u * ROW_QUADS]);
}

// Four columns of four vectors. Those past the end repeat the last one.
fn four_inputs(vector: u32, column: u32) -> mat4x4f {
    let at = min(vector + vec4(0u, 1u, 2u, 3u), vec4(arguments.vectors - 1u)) * COLUMNS + column;
    return mat4x4f(input_quad(at.x, 4u), input_quad(at.y, 4u), input_quad(at.z, 4u), input_quad(at.w, 4u));
}

// `sums` is [vector, row].
fn add_columns(sums: mat4x4f, columns: mat4x4f, inputs: mat4x4f) -> mat4x4f {
    let factors = transpose(inputs);
    let half_way = add_outer_product(add_outer_product(sums, columns[0], factors[0]), columns[1], factors[1]);
    return add_outer_product(add_outer_product(half_way, columns[2], factors[2]), columns[3], factors[3]);
}

fn emit(vector: u32, row: u32, sums: mat4x4f) {
    if row >= arguments.rows { return; }
    let added = bias_quad(arguments.first_row + row, 4u);
    let at = (vector + vec4(0u, 1u, 2u, 3u)) * arguments.output_width + arguments.first_row + row;
    if vector < arguments.vectors { set_output_quad(at.x, sums[0] + added); }
    if vector + 1u < arguments.vectors { set_output_quad(at.y, sums[1] + added); }
    if vector + 2u < arguments.vectors { set_output_quad(at.z, sums[2] + added); }
    if vector + 3u < arguments.vectors { set_output_quad(at.w, sums[3] + added); }
}

fn project_patches(workgroup: u32, thread: u32) {
    let blocks = divide_up(arguments.rows, ROWS);
    let first_row = workgroup % blocks * ROWS;
    let place = place_of(0u);
    let rows = min(first_row + thread % ROW_QUADS * 4u + vec4(0u, 1u, 2u, 3u), vec4(arguments.rows - 1u));
    for (var column = thread / ROW_QUADS * 8u; column < COLUMNS; column += THREADS / ROW_QUADS * 8u) {
        let a = weight_octet(place, rows.x, column);
        let b = weight_octet(place, rows.y, column);
        let c = weight_octet(place, rows.z, column);
        let d = weight_octet(place, rows.w, column);
        stage(column * ROW_QUADS + thread % ROW_QUADS, mat4x4f(a[0], b[0], c[0], d[0]));
        stage((column + 4u) * ROW_QUADS + thread % ROW_QUADS, mat4x4f(a[1], b[1], c[1], d[1]));
    }
    workgroupBarrier();

    let vector = workgroup / blocks * THREADS + thread / RIGHT * 8u;
    let quad = thread % RIGHT;
    var upper_left = mat4x4f();
    var upper_right = mat4x4f();
    var lower_left = mat4x4f();
    var lower_right = mat4x4f();
    // With a constant bound, NVIDIA's driver makes this loop four times as slow.
    for (var column = 0u; column < arguments.columns; column += 4u) {
        let upper = four_inputs(vector, column);
        let lower = four_inputs(vector + 4u, column);
        let left = four_columns(column * ROW_QUADS + quad);
        let right = four_columns(column * ROW_QUADS + quad + RIGHT);
        upper_left = add_columns(upper_left, left, upper);
        upper_right = add_columns(upper_right, right, upper);
        lower_left = add_columns(lower_left, left, lower);
        lower_right = add_columns(lower_right, right, lower);
    }
    emit(vector, first_row + 4u * quad, upper_left);
    emit(vector, first_row + 4u * (quad + RIGHT), upper_right);
    emit(vector + 4u, first_row + 4u * quad, lower_left);
    emit(vector + 4u, first_row + 4u * (quad + RIGHT), lower_right);
}
