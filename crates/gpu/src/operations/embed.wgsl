// A thread for each four outputs. Ids outside this piece of the table are left to another launch, or to none.
fn embed(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    let quads = divide_up(arguments.columns, 4u);
    let token = index / quads;
    if token >= arguments.tokens { return; }
    let row = ids(token) - arguments.first_row;
    if row >= arguments.rows { return; }
    let column = index % quads * 4u;
    let values = weight_quad(place_of(0u), row, column) * arguments.scale;
    for (var at = 0u; at < min(4u, arguments.columns - column); at++) {
        set_output(token * arguments.columns + column + at, values[at]);
    }
}
