// A workgroup for each choice of each row. It copies only from this launch's span of the source.
fn gather(workgroup: u32, thread: u32) {
    let choice = arguments.first_choice + workgroup / arguments.rows;
    let position = min(positions(workgroup % arguments.rows * arguments.chosen + choice), arguments.last);
    if position < arguments.first || position >= arguments.end { return; }
    let start = (position - arguments.first) * arguments.width;
    for (var channel = thread; channel < arguments.width; channel += THREADS) {
        set_output(workgroup * arguments.width + channel, source(start + channel));
    }
}
