// `sums` holds each group's mean and inverse deviation, [frames, groups, 2], and then [frames, blocks, channels].
// A launch sees `pixels` of each frame's pixels, from `first_pixel`.

fn statistics_of(frame: u32, channel: u32) -> u32 {
    return 2u * (frame * arguments.groups + channel / (arguments.channels / arguments.groups));
}

fn block_sums_of(frame: u32, block: u32) -> u32 {
    let blocks = divide_up(arguments.frame_pixels, BLOCK);
    return 2u * arguments.frames * arguments.groups + (frame * blocks + block) * arguments.channels;
}

// A thread for each channel of each block.
fn sum_blocks(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    let blocks = divide_up(arguments.pixels, BLOCK);
    let channel = index % arguments.channels;
    let block = index / arguments.channels % blocks;
    let frame = index / arguments.channels / blocks;
    if frame >= arguments.frames { return; }
    let mean = sums(statistics_of(frame, channel));
    var sum = 0.0;
    for (var pixel = block * BLOCK; pixel < min(arguments.pixels, (block + 1u) * BLOCK); pixel++) {
        let value = input((frame * arguments.pixels + pixel) * arguments.channels + channel);
        sum = select(sum + value, fma(value - mean, value - mean, sum), SQUARES);
    }
    set_sums(block_sums_of(frame, arguments.first_pixel / BLOCK + block) + channel, sum);
}

// Eight threads for each group of each frame, which hold the 32 lanes of its sum.
fn sum_groups(workgroup: u32, thread: u32) {
    let own = (workgroup * THREADS + thread) / LANE_THREADS;
    let frame = own / arguments.groups;
    let size = arguments.channels / arguments.groups;
    let count = select(0u, divide_up(arguments.frame_pixels, BLOCK) * size, frame < arguments.frames);
    let start = block_sums_of(frame, 0u) + own % arguments.groups * size;
    var lanes = vec4f();
    for (var index = thread % LANE_THREADS * 4u; index < count; index += 4u * LANE_THREADS) {
        let indices = min(index + vec4(0u, 1u, 2u, 3u), vec4(count - 1u));
        let at = start + indices / size * arguments.channels + indices % size;
        lanes += first_of(vec4(sums(at.x), sums(at.y), sums(at.z), sums(at.w)), count - index);
    }
    partial_sums[thread] = lanes;
    workgroupBarrier();
    if thread % LANE_THREADS != 0u || count == 0u { return; }
    let values = arguments.frame_pixels * size;
    if SQUARES {
        set_sums(2u * own + 1u, inverse_rms(sum_lanes(thread), values, arguments.epsilon));
    } else {
        set_sums(2u * own, divide(sum_lanes(thread), f32(values)));
    }
}

// A thread for each value.
fn normalise_groups(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    let channel = index % arguments.channels;
    let frame = index / arguments.channels / arguments.pixels;
    if frame >= arguments.frames { return; }
    let at = statistics_of(frame, channel);
    set_output(index, silu(fma((input(index) - sums(at)) * sums(at + 1u), weight(channel), bias(channel))));
}
