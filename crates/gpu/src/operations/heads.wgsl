// Eight threads for each head, which hold the 32 lanes of its sum of squares.

fn normalised(start: u32, channel: u32, inverse: f32) -> f32 {
    let value = input(start + channel) * inverse;
    if WEIGHTED { return value * weight(channel); }
    return value;
}

fn gather_heads(workgroup: u32, thread: u32) {
    let lane = thread % LANE_THREADS;
    let own = (workgroup * THREADS + thread) / LANE_THREADS;
    let head = min(own, arguments.count - 1u);
    let row = head / arguments.heads;
    let start = row * arguments.input_width + arguments.first + head % arguments.heads * arguments.stride;
    var inverse = 1.0;
    if NORMALISED {
        var squares = vec4f();
        for (var channel = 4u * lane; channel < WIDTH; channel += 4u * LANE_THREADS) {
            let at = start + min(channel + vec4(0u, 1u, 2u, 3u), vec4(WIDTH - 1u));
            let quad = first_of(vec4(input(at.x), input(at.y), input(at.z), input(at.w)), WIDTH - channel);
            squares = fma(quad, quad, squares);
        }
        partial_sums[thread] = squares;
        workgroupBarrier();
        inverse = inverse_rms(sum_lanes(thread - lane), WIDTH, arguments.epsilon);
    }
    if own != head { return; }

    for (var pair = lane; pair < PAIRS; pair += LANE_THREADS) {
        let cosine = angles(2u * PAIRS * row + pair);
        let sine = angles(2u * PAIRS * row + PAIRS + pair);
        let real = normalised(start, pair, inverse);
        let imaginary = normalised(start, pair + PAIRS, inverse);
        set_output(head * WIDTH + pair, real * cosine - imaginary * sine);
        set_output(head * WIDTH + PAIRS + pair, imaginary * cosine + real * sine);
    }
    for (var channel = 2u * PAIRS + lane; channel < WIDTH; channel += LANE_THREADS) {
        set_output(head * WIDTH + channel, normalised(start, channel, inverse));
    }
}
