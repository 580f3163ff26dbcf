// A thread takes a run of samples of one channel.
BOUNDED_KERNEL(snake, 3) {
    constexpr u32 DELAY = TAPS / 2 - 1, MARGIN = FILTERED ? DELAY : 0;
    const u64 item = u64(blockIdx.x) * THREADS + threadIdx.x, channels = arguments.channels;
    if (item / channels * RUN >= arguments.samples) {
        return;
    }
    const u32 first = item / channels * RUN, channel = item % channels, left = arguments.samples - first;
    const float frequency = arguments.frequencies[channel], amplitude = arguments.amplitudes[channel];
    const auto activated = [&](float value) { return fmaf(amplitude, sine_squared(frequency * value), value); };
    const auto inputs = Values<RUN + 2 * MARGIN>::of([&](u32 index) {
        return arguments.input[min(max(first + index, MARGIN) - MARGIN, arguments.samples - 1) * channels + channel];
    });

    Values<RUN> results;
    if constexpr (FILTERED) {
        // Entry `index` is at `2 · first + index − DELAY` of the upsampled signal, whose ends repeat.
        constexpr u32 DOUBLED = 2 * RUN + TAPS - 2;
        float doubled[DOUBLED];
#pragma unroll
        for (u32 index = 0; index < DOUBLED; index++) {
            float sum = 0.0f;
#pragma unroll
            for (u32 tap = index % 2; tap < TAPS; tap += 2) {
                sum = fmaf(arguments.up[tap], inputs[(2 * MARGIN + index - tap) / 2], sum);
            }
            doubled[index] = activated(2.0f * sum);
        }
#pragma unroll
        for (u32 index = 0; index < DOUBLED; index++) {
            if (index < DELAY ? first == 0 : (index - DELAY) / 2 >= left) {
                doubled[index] = doubled[index <= DELAY ? DELAY : index - 1];
            }
        }
        results = Values<RUN>::of([&](u32 index) {
            float sum = 0.0f;
#pragma unroll
            for (u32 tap = 0; tap < TAPS; tap++) {
                sum = fmaf(arguments.down[tap], doubled[2 * index + tap], sum);
            }
            return sum;
        });
    } else {
        results = Values<RUN>::of([&](u32 index) { return activated(inputs[index]); });
    }
#pragma unroll
    for (u32 index = 0; index < RUN; index++) {
        if (index < left) {
            arguments.output[(first + index) * channels + channel] = results[index];
        }
    }
}
