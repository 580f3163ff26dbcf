// A workgroup for each head: the three convolutions, the recurrence, the norm and the gate, row after row.
fn kda(head: u32, thread: u32) {
    let row_width = arguments.heads * WIDTH;
    let channel = head * WIDTH + thread;
    // The distance between the histories of query, key and value.
    let kept = (TAPS - 1u) * row_width;
    load_state(head, thread);

    // The latest inputs of this thread's channel: query, key and value.
    var window: array<vec3f, TAPS>;
    if thread < WIDTH {
        for (var tap = 0u; tap < TAPS - 1u; tap++) {
            let at = tap * row_width + channel;
            window[tap] = vec3(history(at), history(at + kept), history(at + 2u * kept));
        }
    }
    for (var row = 0u; row < arguments.rows; row++) {
        let index = row * row_width + channel;
        var sums = vec3f();
        var weight = 0.0;
        var gate_input = 0.0;
        if thread < WIDTH {
            weight = norm(thread);
            gate_input = gate(index);
            window[TAPS - 1u] = vec3(query(index), key(index), value(index));
            for (var tap = 0u; tap < TAPS; tap++) {
                let at = channel * TAPS + tap;
                sums = fma(vec3(query_taps(at), key_taps(at), value_taps(at)), window[tap], sums);
            }
            for (var tap = 0u; tap < TAPS - 1u; tap++) { window[tap] = window[tap + 1u]; }
        }
        let result = advance(head, row, thread, vec3(silu(sums.x), silu(sums.y), silu(sums.z)));

        if thread < WIDTH { channels[thread] = vec4(result); }
        let inverse = inverse_rms(sums_of_squares(thread).x, WIDTH, arguments.epsilon);
        if thread < WIDTH { set_output(index, result * inverse * weight * sigmoid(gate_input)); }
    }

    store_state(head, thread);
    if thread < WIDTH {
        for (var tap = 0u; tap < TAPS - 1u; tap++) {
            let at = tap * row_width + channel;
            set_history(at, window[tap].x);
            set_history(at + kept, window[tap].y);
            set_history(at + 2u * kept, window[tap].z);
        }
    }
}
