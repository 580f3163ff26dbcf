// The product in int8 for any shape and alignment. A thread for each sum.
fn quantised_linear(workgroup: u32, thread: u32) {
    let index = workgroup * THREADS + thread;
    let vector = index / arguments.rows;
    let row = index % arguments.rows;
    if vector >= arguments.vectors { return; }
    let columns = arguments.columns;
    let spans = divide_up(columns, arguments.span);

    var total = 0.0;
    for (var span = 0u; span < spans; span++) {
        var sum = 0;
        for (var column = span * arguments.span; column < min((span + 1u) * arguments.span, columns); column += 4u) {
            let weights = code_word(arguments.codes_start + row * columns + column);
            sum += dot4I8Packed(input((vector * columns + column) / 4u), weights);
        }
        total += settled(vec4(f32(sum) * vector_scales(vector * spans + span))).x;
    }

    let at = vector * arguments.output_width + arguments.first_row + row;
    var old = 0.0;
    if reads_old_value() { old = output(at); }
    set_output(at, updated(old, settled(vec4(total * row_scale(row))).x));
}
