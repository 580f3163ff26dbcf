KERNEL(rotate) {
    using Pack = Values<PACK>;
    const u64 pair = (u64(blockIdx.x) * THREADS + threadIdx.x) * PACK;
    if (pair >= arguments.all_pairs) {
        return;
    }
    const u32 half = arguments.head_pairs, channel = pair % half;
    const float *angles = arguments.angles + pair / arguments.row_pairs * 2 * half + channel;
    float *target = arguments.target + (2 * pair - channel);
    const Pack cosines = Pack::at(angles), sines = Pack::at(angles + half);
    const Pack real = Pack::at(target), imaginary = Pack::at(target + half);
    Pack::of([&](int at) { return real[at] * cosines[at] - imaginary[at] * sines[at]; }).store(target);
    Pack::of([&](int at) { return imaginary[at] * cosines[at] + real[at] * sines[at]; }).store(target + half);
}
