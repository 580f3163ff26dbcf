// A row's candidates are its saved sums and then its running sum. `scores` is [rows, blocks + 1].

// A workgroup for each candidate of each row.
fn score_candidates(workgroup: u32, thread: u32) {
    let candidate = workgroup % (arguments.blocks + 1u);
    let start = workgroup / (arguments.blocks + 1u) * arguments.width;
    var products = vec4f();
    var squares = vec4f();
    if thread < TEAM {
        for (var column = 4u * thread; column < arguments.width; column += 4u * TEAM) {
            let remaining = arguments.width - column;
            let direction = norm_quad(column, remaining) * projection_quad(column, remaining);
            var values: vec4f;
            if candidate < arguments.blocks {
                values = saved_quad(candidate * arguments.block_size + start + column, remaining);
            } else {
                values = running_quad(start + column, remaining);
            }
            products = fma(values, direction, products);
            squares = fma(values, values, squares);
        }
    }
    let product = sum_team(products, thread, TEAM);
    let inverse = inverse_rms(sum_team(squares, thread, TEAM), arguments.width, arguments.epsilon);
    if thread == 0u { set_scores(workgroup, product * inverse); }
}

// There are fewer candidates than threads.
var<workgroup> row_scores: array<f32, THREADS>;
var<workgroup> shares: array<f32, THREADS>;

// A thread for each output, and a workgroup within one row.
fn mix_candidates(workgroup: u32, thread: u32) {
    let parts = divide_up(arguments.width, THREADS);
    let row = workgroup / parts;
    let count = arguments.blocks + 1u;
    if thread < count { row_scores[thread] = scores(row * count + thread); }
    workgroupBarrier();
    if thread < count {
        var largest = LOWEST;
        for (var other = 0u; other < count; other++) { largest = max(largest, row_scores[other]); }
        var total = 0.0;
        for (var other = 0u; other < count; other++) { total += exponential(row_scores[other] - largest); }
        shares[thread] = divide(exponential(row_scores[thread] - largest), total);
    }
    workgroupBarrier();

    let column = workgroup % parts * THREADS + thread;
    if column >= arguments.width { return; }
    let index = row * arguments.width + column;
    var sum = 0.0;
    for (var block = 0u; block < arguments.blocks; block++) {
        sum = fma(shares[block], saved(block * arguments.block_size + index), sum);
    }
    set_output(index, fma(shares[arguments.blocks], running(index), sum));
}
