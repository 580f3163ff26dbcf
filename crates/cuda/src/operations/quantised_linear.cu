// A warp makes one output, in the reference's order.

DEVICE float from_e4m3(u32 code) {
    // In the lowest bits of a float's exponent, the code's own make its value times 2⁻¹²⁰, subnormal or not.
    const float value = __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f;
    return (code & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000) : value;
}

KERNEL(quantised_linear) {
    const u64 index = u64(blockIdx.x) * (THREADS / WARP) + threadIdx.x / WARP, row = index / arguments.outputs;
    if (row >= arguments.rows) {
        return;
    }
    const u32 output = index % arguments.outputs, lane = threadIdx.x % WARP, columns = arguments.columns;
    const u8 *input = arguments.input + row * columns, *weights = arguments.weights + u64(output) * columns;
    const float *scale = arguments.input_scales + row * ((columns + arguments.span - 1) / arguments.span);
    float total = 0.0f;
    for (u32 first = 0; first < columns; first += arguments.span) {
        const u32 end = min(first + arguments.span, columns);
        if constexpr (IS_FP8) {
            float sum = 0.0f;
            for (u32 column = first + lane; column < end; column += WARP) {
                sum = fmaf(from_e4m3(input[column]), from_e4m3(weights[column]), sum);
            }
            total += sum_lanes(sum) * *scale++;
        } else {
            const auto word = [](const u8 *codes) { return *reinterpret_cast<const u32 *>(codes); };
            int sum = 0;
            for (u32 column = first + 4 * lane; column < end; column += 4 * WARP) {
                sum = dot_bytes(word(input + column), word(weights + column), sum);
            }
            total += float(__reduce_add_sync(ALL_LANES, sum)) * *scale++;
        }
    }
    if (lane == 0) {
        arguments.epilogue(total * arguments.weight_scales[output], arguments.output[index]);
    }
}
