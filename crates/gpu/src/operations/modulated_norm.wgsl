// A workgroup for each row.
fn modulated_norm(row: u32, thread: u32) {
    let width = arguments.width;
    let start = row * width;
    let first = select(width, 4u * thread, thread < TEAM);
    var mean = 0.0;
    if CENTRED {
        var sums = vec4f();
        for (var column = first; column < width; column += 4u * TEAM) {
            sums += input_quad(start + column, width - column);
        }
        mean = divide(sum_team(sums, thread, TEAM), f32(width));
    }
    var squares = vec4f();
    for (var column = first; column < width; column += 4u * TEAM) {
        let centred = first_of(input_quad(start + column, width - column) - mean, width - column);
        squares = fma(centred, centred, squares);
    }
    let inverse = inverse_rms(sum_team(squares, thread, TEAM), width, arguments.epsilon);

    var entry = 0u;
    if arguments.entries > 0u { entry = min(choices(row), arguments.entries - 1u) * width; }
    for (var column = thread; column < width; column += THREADS) {
        var value = (input(start + column) - mean) * inverse * weight(column);
        if CENTRED { value += bias(column); }
        if arguments.entries > 0u { value = fma(value, 1.0 + scales(entry + column), shifts(entry + column)); }
        set_output(start + column, value);
    }
}
