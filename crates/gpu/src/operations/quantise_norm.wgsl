// Quantises the result of `modulated_norm`, which is never stored.

var<private> source_row: Row;

fn prepare_source(row: u32, thread: u32) {
    source_row = measure_row(row, thread);
}

fn source_quad(row: u32, column: u32) -> vec4f {
    return settled(modulated_quad(source_row, column));
}

fn quantise_norm(workgroup: u32, thread: u32) {
    quantise_span(workgroup, thread);
}
