// A thread for each value.
fn gated_add(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    if index >= arguments.count { return; }
    var entry = 0u;
    if arguments.entries > 1u { entry = min(choices(index / arguments.width), arguments.entries - 1u); }
    set_output(index, fma(gates(entry * arguments.width + index % arguments.width), input(index), output(index)));
}
