// The normalisation and modulation of a row, which a workgroup shares.

// Where a row and its entry in the tables start, and its statistics.
struct Row { start: u32, entry: u32, mean: f32, inverse: f32 }

// Every thread must call it.
fn measure_row(row: u32, thread: u32) -> Row {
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
    return Row(start, entry, mean, inverse);
}

// Four results, of which those past the row's end mean nothing.
fn modulated_quad(row: Row, column: u32) -> vec4f {
    let remaining = arguments.width - column;
    let normalised = settled((input_quad(row.start + column, remaining) - row.mean) * row.inverse);
    var quad = normalised * weight_quad(column, remaining);
    if CENTRED { quad = settled(quad) + bias_quad(column, remaining); }
    if arguments.entries == 0u { return quad; }
    return fma(quad, 1.0 + scales_quad(row.entry + column, remaining), shifts_quad(row.entry + column, remaining));
}
