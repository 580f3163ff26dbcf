KERNEL(group_norm) {
    using Pack = Values<PACK>;
    const u64 start = (u64(blockIdx.x) * THREADS + threadIdx.x) * PACK;
    if (start >= arguments.size) {
        return;
    }
    const Pack values = Pack::at(arguments.input + start);
    const u64 pixel = start / arguments.channels;
    const u32 channel = start - pixel * arguments.channels;
    const u32 entry = pixel / arguments.pixels * arguments.channels + channel;
    const Pack means = Pack::at(arguments.means + entry), inverses = Pack::at(arguments.inverses + entry);
    const Pack gains = Pack::at(arguments.weight + channel), bias = Pack::at(arguments.bias + channel);
    const auto result = [&](int at) {
        return silu(fmaf((values[at] - means[at]) * inverses[at], gains[at], bias[at]));
    };
    Pack::of(result).store(arguments.output + start);
}
