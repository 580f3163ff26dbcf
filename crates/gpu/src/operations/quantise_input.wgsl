// Quantises the input as it is.

fn prepare_source(row: u32, thread: u32) {}

fn source_quad(row: u32, column: u32) -> vec4f {
    return input_quad(row * arguments.width + column, 4u);
}

fn quantise(workgroup: u32, thread: u32) {
    quantise_span(workgroup, thread);
}
