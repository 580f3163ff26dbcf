// A workgroup finds the scale of each row of BF16 weights.
fn measure_weights(row: u32, thread: u32) {
    var magnitude = 0u;
    for (var column = 8u * thread; column < arguments.columns; column += 8u * THREADS) {
        let octet = weight_octet(place_of(0u), row, column);
        magnitude = max(magnitude, max(magnitude_of(octet[0]), magnitude_of(octet[1])));
    }
    let scale = common_scale(magnitude, thread);
    if thread == 0u { set_factors(arguments.first_row + row, scale); }
}
