// A block normalises and modulates one row, of which each thread keeps `RUNS` runs of `RUN` values.
// It stores the row in 8 bits if it `QUANTISES`, and else in BF16.

// The sum of the block's values, in every thread. Each call needs `partials` of its own.
DEVICE float sum_of_block(float value, float (&partials)[THREADS / WARP]) {
    value = sum_lanes(value);
    if (threadIdx.x % WARP == 0) {
        partials[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    return sum_lanes(threadIdx.x % WARP < THREADS / WARP ? partials[threadIdx.x % WARP] : 0.0f);
}

BOUNDED_KERNEL(enter_branch, RUNS * RUN <= 24 ? 4 : 1) {
    __shared__ float partials[2][THREADS / WARP];
    const u32 width = arguments.width;
    const u64 start = u64(blockIdx.x) * width;
    const u64 entry = arguments.choices ? u64(arguments.choices[blockIdx.x]) * width : 0;
    float values[RUNS][RUN] = {};
    const auto for_each_run = [&](auto work) {
#pragma unroll
        for (u32 run = 0; run < RUNS; run++) {
            const u32 first = RUN * (run * THREADS + threadIdx.x);
            if (first < width) {
                work(values[run], first);
            }
        }
    };
    for_each_run([&](float(&run)[RUN], u32 first) { load_floats(run, arguments.input + start + first); });

    float mean = 0.0f, squares = 0.0f;
    if (arguments.bias) {
        for_each_run([&](float(&run)[RUN], u32) {
#pragma unroll
            for (int at = 0; at < RUN; at += 4) {
                mean += (run[at] + run[at + 1]) + (run[at + 2] + run[at + 3]);
            }
        });
        mean = sum_of_block(mean, partials[0]) / float(width);
    }
    for_each_run([&](float(&run)[RUN], u32) {
        for (float &value : run) {
            value -= mean;
            squares = fmaf(value, value, squares);
        }
    });
    const float inverse = rsqrtf(sum_of_block(squares, partials[1]) / float(width) + arguments.epsilon);

    for_each_run([&](float(&run)[RUN], u32 first) {
        const auto weights = Values<RUN>::at(arguments.weight + first);
#pragma unroll
        for (int at = 0; at < RUN; at++) {
            run[at] *= inverse * weights[at];
        }
        add_bias_piece(run, arguments.bias, first);
        if (arguments.choices) {
            const auto scales = Values<RUN>::at(arguments.scales + entry + first);
            const auto shifts = Values<RUN>::at(arguments.shifts + entry + first);
#pragma unroll
            for (int at = 0; at < RUN; at++) {
                run[at] = fmaf(run[at], 1.0f + scales[at], shifts[at]);
            }
        }
        if constexpr (!QUANTISES) {
            store_bf16(arguments.output + start + first, run);
        }
    });
    if constexpr (QUANTISES) {
        store_quantised<0>(arguments.output + start, width, values);
    }
}
