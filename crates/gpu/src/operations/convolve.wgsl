// A thread for each channel, which slides a window down the rows.
fn convolve(workgroup: u32, thread: u32) {
    let channel = workgroup * THREADS + thread;
    let channels = arguments.channels;
    if channel >= channels { return; }
    var window: array<f32, TAPS>;
    for (var tap = 0u; tap < TAPS - 1u; tap++) { window[tap] = history(tap * channels + channel); }
    for (var row = 0u; row < arguments.rows; row++) {
        window[TAPS - 1u] = signal(row * channels + channel);
        var sum = 0.0;
        for (var tap = 0u; tap < TAPS; tap++) { sum = fma(taps(channel * TAPS + tap), window[tap], sum); }
        set_signal(row * channels + channel, silu(sum));
        for (var tap = 0u; tap < TAPS - 1u; tap++) { window[tap] = window[tap + 1u]; }
    }
    for (var tap = 0u; tap < TAPS - 1u; tap++) { set_history(tap * channels + channel, window[tap]); }
}
