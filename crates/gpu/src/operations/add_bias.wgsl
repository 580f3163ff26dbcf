// A thread for each value.
fn add_bias(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    if index < arguments.count { set_output(index, output(index) + bias(index % arguments.width)); }
}
