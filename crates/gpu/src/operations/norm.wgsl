// A workgroup for each part of each row.

// Four of the row's normalised inputs, with zeros after the last.
fn normalised_quad(start: u32, column: u32) -> vec4f {
    let within = min(column, (arguments.width - 1u) / 4u * 4u);
    let count = arguments.normalised - min(column, arguments.normalised);
    return first_of(input_quad(start + within, arguments.width - within), count);
}

fn norm(workgroup: u32, thread: u32) {
    const STEP = 4u * TEAM;
    let start = workgroup / arguments.parts * arguments.width;
    var squares = vec4f();
    if thread < TEAM {
        // Four loads are under way at once, since a lone row is bound by their latency.
        for (var column = 4u * thread; column < arguments.normalised; column += 4u * STEP) {
            let a = normalised_quad(start, column);
            let b = normalised_quad(start, column + STEP);
            let c = normalised_quad(start, column + 2u * STEP);
            let d = normalised_quad(start, column + 3u * STEP);
            squares = fma(d, d, fma(c, c, fma(b, b, fma(a, a, squares))));
        }
    }
    let inverse = inverse_rms(sum_team(squares, thread, TEAM), arguments.normalised, arguments.epsilon);

    let first = workgroup % arguments.parts * THREADS + thread;
    for (var column = first; column < arguments.width; column += arguments.parts * THREADS) {
        var value = input(start + column);
        if column < arguments.normalised { value = value * inverse * weight(column); }
        set_output(start + column, value);
    }
}
