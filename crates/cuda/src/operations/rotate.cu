KERNEL(rotate) {
    using Pack = Values<PACK>;
    const u64 pair = (u64(blockIdx.x) * THREADS + threadIdx.x) * PACK;
    if (pair >= arguments.all_pairs) {
        return;
    }
    const u32 half = arguments.head_pairs, channel = pair % half;
    const float *angles = arguments.angles + pair / arguments.row_pairs * 2 * half + channel;
    float *head = arguments.target + pair / half * arguments.head_width;
    float *target = head + arguments.first + (channel << arguments.interleaved);
    float *partner = target + (arguments.interleaved ? 1 : half);
    const Pack cosines = Pack::at(angles), sines = Pack::at(angles + half);
    const Pack real = Pack::at(target), imaginary = Pack::at(partner);
    Pack::of([&](int at) { return real[at] * cosines[at] - imaginary[at] * sines[at]; }).store(target);
    Pack::of([&](int at) { return imaginary[at] * cosines[at] + real[at] * sines[at]; }).store(partner);
}
