// A workgroup for each head.
fn delta_rule(head: u32, thread: u32) {
    load_state(head, thread);
    for (var row = 0u; row < arguments.rows; row++) {
        let index = (row * arguments.heads + head) * WIDTH + thread;
        var inputs = vec3f();
        if thread < WIDTH { inputs = vec3(query(index), key(index), value(index)); }
        let result = advance(head, row, thread, inputs);
        if thread < WIDTH { set_value(index, result); }
    }
    store_state(head, thread);
}
