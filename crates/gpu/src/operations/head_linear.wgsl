// Copies the channels at the end of each head that the product leaves out. A thread for each.
fn carry(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    let head = index / arguments.carried;
    if head >= arguments.heads { return; }
    let from_end = arguments.carried - index % arguments.carried;
    set_output((head + 1u) * arguments.output_width - from_end, input((head + 1u) * arguments.input_width - from_end));
}
