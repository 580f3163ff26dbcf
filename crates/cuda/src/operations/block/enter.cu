// A block normalises and modulates one row, of which each thread keeps `QUADS` runs of four values.

// The sum of the block's values, in every thread. Each call needs `partials` of its own.
DEVICE float sum_of_block(float value, float (&partials)[THREADS / WARP]) {
    value = sum_lanes(value);
    if (threadIdx.x % WARP == 0) {
        partials[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    return sum_lanes(threadIdx.x % WARP < THREADS / WARP ? partials[threadIdx.x % WARP] : 0.0f);
}

BOUNDED_KERNEL(enter_branch, QUADS <= 6 ? 4 : 1) {
    __shared__ float partials[2][THREADS / WARP];
    const u32 width = arguments.width;
    const u64 start = u64(blockIdx.x) * width;
    const u64 entry = arguments.choices ? u64(arguments.choices[blockIdx.x]) * width : 0;
    float values[QUADS][4] = {};
    const auto for_each_quad = [&](auto work) {
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) {
            const u32 first = 4 * (quad * THREADS + threadIdx.x);
            if (first < width) {
                work(values[quad], first);
            }
        }
    };
    for_each_quad([&](float(&quad)[4], u32 first) { load_floats(quad, arguments.input + start + first); });

    float mean = 0.0f, squares = 0.0f;
    if (arguments.bias) {
        for_each_quad([&](float(&quad)[4], u32) { mean += (quad[0] + quad[1]) + (quad[2] + quad[3]); });
        mean = sum_of_block(mean, partials[0]) / float(width);
    }
    for_each_quad([&](float(&quad)[4], u32) {
        for (float &value : quad) {
            value -= mean;
            squares = fmaf(value, value, squares);
        }
    });
    const float inverse = rsqrtf(sum_of_block(squares, partials[1]) / float(width) + arguments.epsilon);

    for_each_quad([&](float(&quad)[4], u32 first) {
        const auto weights = Values<4>::at(arguments.weight + first);
#pragma unroll
        for (int at = 0; at < 4; at++) {
            quad[at] *= inverse * weights[at];
        }
        add_bias_piece(quad, arguments.bias, first);
        if (arguments.choices) {
            const auto scales = Values<4>::at(arguments.scales + entry + first);
            const auto shifts = Values<4>::at(arguments.shifts + entry + first);
#pragma unroll
            for (int at = 0; at < 4; at++) {
                quad[at] = fmaf(quad[at], 1.0f + scales[at], shifts[at]);
            }
        }
        store_bf16(arguments.output + start + first, quad);
    });
}
