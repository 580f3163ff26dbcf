// One head of the gated delta rule. Thread `part * WIDTH + column` holds SPAN keys of one column of the state. The
// first WIDTH threads also each bring in one channel of a row, and take out one channel of its result.

const SPAN = WIDTH / PARTS;

var<private> cells: array<f32, SPAN>;
// For each channel: the query, the key, the decay and the value.
var<workgroup> channels: array<vec4f, WIDTH>;
var<workgroup> predictions: array<f32, THREADS>;
var<workgroup> results: array<f32, THREADS>;

// Spare threads repeat the work of the last part, and store nothing.
fn first_key(thread: u32) -> u32 {
    return min(thread / WIDTH, PARTS - 1u) * SPAN;
}

fn load_state(head: u32, thread: u32) {
    let start = (head * WIDTH + first_key(thread)) * WIDTH + thread % WIDTH;
    for (var at = 0u; at < SPAN; at++) { cells[at] = state(start + at * WIDTH); }
}

fn store_state(head: u32, thread: u32) {
    if thread >= PARTS * WIDTH { return; }
    let start = (head * WIDTH + first_key(thread)) * WIDTH + thread % WIDTH;
    for (var at = 0u; at < SPAN; at++) { set_state(start + at * WIDTH, cells[at]); }
}

// The sums of the squares of the channels' first and second members, in the reference's order.
fn sums_of_squares(thread: u32) -> vec2f {
    workgroupBarrier();
    if thread < 2u * LANE_THREADS {
        let member = thread / LANE_THREADS;
        var sums = vec4f();
        for (var channel = thread % LANE_THREADS * 4u; channel < WIDTH; channel += 4u * LANE_THREADS) {
            let at = min(channel + vec4(0u, 1u, 2u, 3u), vec4(WIDTH - 1u));
            let members = vec4(
                channels[at.x][member], channels[at.y][member], channels[at.z][member], channels[at.w][member]);
            let quad = first_of(members, WIDTH - channel);
            sums = fma(quad, quad, sums);
        }
        partial_sums[thread] = sums;
    }
    workgroupBarrier();
    return vec2(sum_lanes(0u), sum_lanes(LANE_THREADS));
}

fn decay_of(head: u32, row: u32, channel: u32) -> f32 {
    let z = decay_input((row * arguments.heads + head) * WIDTH + channel) + decay_bias(head * WIDTH + channel);
    let rate = exponential(log_rate(head));
    if FLOORED { return exponential(arguments.decay_floor * sigmoid(rate * z)); }
    return exponential(-rate * softplus(z));
}

// Takes a row's query, key and value from the first WIDTH threads, updates the state, and gives them the result.
fn advance(head: u32, row: u32, thread: u32, inputs: vec3f) -> f32 {
    let column = thread % WIDTH;
    let step_size = sigmoid(strength(row * arguments.heads + head));
    var own = vec4f();
    if thread < WIDTH {
        own = vec4(inputs.xy, decay_of(head, row, thread), inputs.z);
        channels[thread] = own;
    }
    let squares = sums_of_squares(thread);
    if thread < WIDTH {
        let query_factor = divide(divide(1.0, square_root(squares.x + 1e-6)), sqrt(f32(WIDTH)));
        channels[thread] = vec4(own.x * query_factor, own.y * divide(1.0, square_root(squares.y + 1e-6)), own.zw);
    }
    workgroupBarrier();

    let first = first_key(thread);
    var predicted = 0.0;
    for (var at = 0u; at < SPAN; at++) {
        let channel = channels[first + at];
        cells[at] *= channel.z;
        predicted = fma(cells[at], channel.y, predicted);
    }
    if PARTS > 1u {
        predictions[thread] = predicted;
        workgroupBarrier();
        predicted = 0.0;
        for (var part = 0u; part < PARTS; part++) { predicted += predictions[part * WIDTH + column]; }
    }

    let correction = step_size * (channels[column].w - predicted);
    var result = 0.0;
    for (var at = 0u; at < SPAN; at++) {
        let channel = channels[first + at];
        cells[at] = fma(channel.y, correction, cells[at]);
        result = fma(cells[at], channel.x, result);
    }
    results[thread] = result;
    workgroupBarrier();
    for (var part = 1u; part < PARTS; part++) { result += results[part * WIDTH + column]; }
    return result;
}
