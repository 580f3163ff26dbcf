// A thread activates eight values in place. `FUNCTION` counts as `dipper_ops::operations::Function` does.
KERNEL(activate_expansion) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= arguments.pieces) {
        return;
    }
    const u32 first = index % (arguments.width / 8) * 8;
    float values[8], ups[8];
    load_bf16(values, arguments.target + u64(index) * 8);
    if constexpr (GATED) {
        load_bf16(ups, arguments.up + u64(index) * 8);
        add_bias_piece(ups, arguments.up_bias, first);
    }
    add_bias_piece(values, arguments.bias, first);
#pragma unroll
    for (int at = 0; at < 8; at++) {
        const float x = values[at], activated = FUNCTION == 0 ? quick_silu(x) : FUNCTION == 1 ? gelu(x) : gelu_tanh(x);
        values[at] = GATED ? activated * ups[at] : activated;
    }
    store_bf16(arguments.target + u64(index) * 8, values);
}
