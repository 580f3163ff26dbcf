// A thread for each output.
fn combine(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    if index >= arguments.count { return; }
    let first_pair = index / arguments.width * CHOSEN;
    var sum = 0.0;
    for (var choice = 0u; choice < CHOSEN; choice++) {
        let pair = first_pair + choice;
        sum = fma(weights(pair), results(pair * arguments.width + index % arguments.width), sum);
    }
    set_output(index, sum);
}
