// Each thread copies four chunks of 16 bytes. It adds noise, since some GPUs compress memory that holds only zeros.
fn copy(workgroup: u32, thread: u32) {
    for (var turn = 0u; turn < 4u; turn++) {
        let index = (4u * workgroup + turn) * THREADS + thread;
        output[index] = input[index] + index * vec4(0x9e3779b1u, 0x85ebca6bu, 0xc2b2ae35u, 0x27d4eb2fu);
    }
}
