// A thread for each pair of channels.
fn rotate(workgroup: u32, thread: u32) {
    let pair = workgroup * THREADS + thread;
    if pair >= arguments.pairs { return; }
    let half_width = arguments.head_width / 2u;
    let index = pair / half_width * arguments.head_width + pair % half_width;
    let angle = index / arguments.width * arguments.head_width + pair % half_width;
    let cosine = angles(angle);
    let sine = angles(angle + half_width);
    let real = heads(index);
    let imaginary = heads(index + half_width);
    set_heads(index, real * cosine - imaginary * sine);
    set_heads(index + half_width, imaginary * cosine + real * sine);
}
