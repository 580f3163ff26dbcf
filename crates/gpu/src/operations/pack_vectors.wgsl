// A workgroup scales each vector, rounds it to FP16 and pads it with zeros.
fn pack_vectors(vector: u32, thread: u32) {
    let start = vector * arguments.columns;
    var magnitude = 0u;
    for (var column = 4u * thread; column < arguments.columns; column += 4u * THREADS) {
        magnitude = max(magnitude, magnitude_of(input_quad(start + column, 4u)));
    }
    let scale = common_scale(magnitude, thread);
    if thread == 0u { set_factors(arguments.first_vector_factor + vector, scale); }
    for (var octet = thread; octet < arguments.octets; octet += THREADS) {
        var words = vec4u();
        if 8u * octet < arguments.columns {
            let at = start + 8u * octet;
            words = pack_octet(input_quad(at, 4u) * inverse_of(scale), input_quad(at + 4u, 4u) * inverse_of(scale));
        }
        packed[vector * arguments.octets + octet] = words;
    }
}
