KERNEL(sum_blocks) {
    const u32 item = blockIdx.x * THREADS + threadIdx.x, channels = arguments.channels, channel = item % channels;
    const u32 block = item / channels % arguments.blocks, frame = item / channels / arguments.blocks;
    if (frame >= arguments.frames) {
        return;
    }
    const u32 pixels = pixels_of_block(arguments, block);
    const float *input = arguments.input + (u64(frame) * arguments.pixels + block * BLOCK) * channels + channel;
    // Measured from one of the values, the squares keep their precision however far the mean is from zero.
    const float origin = THIS_PASS == Pass::Mean       ? 0.0f
                         : THIS_PASS == Pass::Variance ? arguments.means[frame * channels + channel]
                                                       : input[0];
    Sums sums = {};
#pragma unroll 32
    for (u32 pixel = 0; pixel < pixels; pixel++) {
        const float distance = input[u64(pixel) * channels] - origin;
        sums = {sums.values + distance, fmaf(distance, distance, sums.squares)};
    }
    if constexpr (THIS_PASS == Pass::Both) {
        const float shift = sums.values / float(pixels);
        sums = {(origin + shift) * float(pixels), fmaxf(fmaf(-shift, sums.values, sums.squares), 0.0f)};
    }
    reinterpret_cast<Sums *>(arguments.sums)[item] = sums;
}
