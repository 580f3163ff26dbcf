// Four channels of four of a row's heads. The last head stands in for those beyond it.
fn head_quads(row: u32, first: u32, channel: u32) -> mat4x4f {
    let heads = min(first + vec4(0u, 1u, 2u, 3u), vec4(arguments.heads - 1u));
    let at = (row * arguments.heads + heads) * WIDTH + channel;
    let left = WIDTH - channel;
    return mat4x4f(query_quad(at.x, left), query_quad(at.y, left), query_quad(at.z, left), query_quad(at.w, left));
}

// Adds four heads' products to a score, in order.
fn weighed(score: f32, row: u32, first: u32, products: vec4f) -> f32 {
    var sum = score;
    for (var head = first; head < min(first + 4u, arguments.heads); head++) {
        sum = fma(weights(row * arguments.heads + head), max(products[head - first], 0.0), sum);
    }
    return sum;
}

// A thread for each position of each row. Neighbouring workgroups read the same keys.
fn index_scores(workgroup: u32, thread: u32) {
    let row = workgroup % arguments.rows;
    let key = workgroup / arguments.rows * THREADS + thread;
    if key >= arguments.count { return; }
    let position = arguments.first + key;
    var score = 0.0;
    for (var head = 0u; head < arguments.heads && position < arguments.reach + row; head += 16u) {
        var products = mat4x4f();
        for (var channel = 0u; channel < WIDTH; channel += 4u) {
            let quad = keys_quad(key * WIDTH + channel, WIDTH - channel);
            products = mat4x4f(
                add_products(products[0], head_quads(row, head, channel), quad),
                add_products(products[1], head_quads(row, head + 4u, channel), quad),
                add_products(products[2], head_quads(row, head + 8u, channel), quad),
                add_products(products[3], head_quads(row, head + 12u, channel), quad));
        }
        score = weighed(weighed(score, row, head, products[0]), row, head + 4u, products[1]);
        score = weighed(weighed(score, row, head + 8u, products[2]), row, head + 12u, products[3]);
    }
    set_output(row * arguments.positions + position, score);
}
