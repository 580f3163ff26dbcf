// A thread for each pair of channels.
fn rotate(workgroup: u32, thread: u32) {
    let pair = workgroup * THREADS + thread;
    if pair >= arguments.pairs { return; }
    let head_pairs = arguments.head_pairs;
    let within = pair % head_pairs;
    let index = pair / head_pairs * arguments.head_width + arguments.first_channel + (within << arguments.interleaved);
    let partner = index + select(head_pairs, 1u, arguments.interleaved != 0u);
    let angle = index / arguments.width * 2u * head_pairs + within;
    let cosine = angles(angle);
    let sine = angles(angle + head_pairs);
    let real = heads(index);
    let imaginary = heads(partner);
    set_heads(index, real * cosine - imaginary * sine);
    set_heads(partner, imaginary * cosine + real * sine);
}
