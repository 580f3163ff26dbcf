// What the three kernels of a product share: see `Product`.

fn place_for(vector: u32) -> Place {
    if arguments.chosen == 0u { return place_of(vector % arguments.matrices); }
    let choice = choices(vector);
    return place_of(select(ABSENT, choice - arguments.first_choice, choice >= arguments.first_choice));
}

fn start_of_input(vector: u32) -> u32 {
    return vector / arguments.vectors_per_input * arguments.input_width;
}

// Applies a finished sum, unless its row is past the end.
fn emit(vector: u32, row: u32, sum: f32) {
    if row >= arguments.rows { return; }
    let index = vector * arguments.output_width + arguments.first_row + row;
    var old = 0.0;
    if reads_old_value() { old = output(index); }
    var fresh = sum;
    if arguments.biased != 0u { fresh += bias(arguments.first_row + row); }
    set_output(index, updated(old, fresh));
}
