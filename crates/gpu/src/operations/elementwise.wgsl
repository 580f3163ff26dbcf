// A thread for each value. Values travel as words, so that a copy keeps ids and the bits of NaN.
fn elementwise(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    if index >= arguments.count { return; }
    if arguments.update == CLEAR {
        set_output(index, 0u);
    } else if arguments.update == STORE {
        set_output(index, input(index));
    } else {
        var fresh = 0.0;
        if arguments.update < APPLY_SILU { fresh = bitcast<f32>(input(index)); }
        set_output(index, bitcast<u32>(updated(bitcast<f32>(output(index)), fresh)));
    }
}
