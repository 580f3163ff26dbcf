// A thread for each output.

fn activated(value: f32, channel: u32) -> f32 {
    return fma(amplitudes(channel), sine_squared(frequencies(channel) * value), value);
}

fn input_at(position: u32, channel: u32) -> f32 {
    return input(min(position, arguments.samples - 1u) * arguments.channels + channel);
}

fn upsampled(index: u32, channel: u32) -> f32 {
    var sum = 0.0;
    for (var turn = 0u; turn < TAPS / 2u; turn++) {
        let tap = 2u * turn + (index + DELAY) % 2u;
        sum = fma(up(tap), input_at((max(index + DELAY, tap) - tap) / 2u, channel), sum);
    }
    return 2.0 * sum;
}

fn snake(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    if index >= arguments.count { return; }
    let position = arguments.first + index / arguments.channels;
    let channel = index % arguments.channels;
    if !FILTERED {
        set_output(index, activated(input_at(position, channel), channel));
        return;
    }
    var sum = 0.0;
    for (var tap = 0u; tap < TAPS; tap++) {
        let doubled = min(max(2u * position + tap, DELAY) - DELAY, 2u * arguments.samples - 1u);
        sum = fma(down(tap), activated(upsampled(doubled, channel), channel), sum);
    }
    set_output(index, sum);
}
