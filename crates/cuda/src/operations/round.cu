// A thread rounds eight channels of one head of one row.
KERNEL(round_to_bf16) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, pieces = (arguments.width + 7) / 8;
    if (index >= arguments.pieces) {
        return;
    }
    const u32 first = index % pieces * 8, head = index / pieces % arguments.heads;
    const u64 row = index / pieces / arguments.heads;
    const float *source = arguments.input + row * arguments.row_stride + head * arguments.head_stride + first;
    float values[8];
    if (arguments.is_aligned) {
        load_floats(values, source);
    } else {
#pragma unroll
        for (u32 at = 0; at < 8; at++) {
            values[at] = first + at < arguments.width ? source[at] : 0.0f;
        }
    }
#pragma unroll
    for (u32 at = 0; at < 8; at++) {
        values[at] *= arguments.factor;
    }
    store_bf16(arguments.output + u64(index) * 8, values);
}
