// A workgroup for each row.
fn modulated_norm(workgroup: u32, thread: u32) {
    let row = measure_row(workgroup, thread);
    for (var column = 4u * thread; column < arguments.width; column += 4u * THREADS) {
        let quad = modulated_quad(row, column);
        @unroll for (var offset = 0u; offset < 4u; offset++) {
            if column + offset < arguments.width { set_output(row.start + column + offset, quad[offset]); }
        }
    }
}
