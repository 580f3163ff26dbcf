// A thread adds eight gated values to the residual stream.
KERNEL(leave_branch) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, pieces = arguments.width / 8;
    if (index >= arguments.pieces) {
        return;
    }
    const u32 first = index % pieces * 8, entry = arguments.choices ? arguments.choices[index / pieces] : 0;
    float update[8], hidden[8], gates[8];
    load_bf16(update, arguments.update + u64(index) * 8);
    load_floats(hidden, arguments.hidden + u64(index) * 8);
    load_floats(gates, arguments.gates + u64(entry) * arguments.width + first);
    add_bias_piece(update, arguments.bias, first);
#pragma unroll
    for (int at = 0; at < 8; at++) {
        hidden[at] = fmaf(gates[at], update[at], hidden[at]);
    }
    store_floats(arguments.hidden + u64(index) * 8, hidden);
}
