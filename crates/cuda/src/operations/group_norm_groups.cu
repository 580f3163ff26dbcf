// A warp takes a group of a frame.
KERNEL(sum_groups) {
    const u32 channels = arguments.channels, size = channels / arguments.groups;
    const u32 frame = blockIdx.x / arguments.groups, first = blockIdx.x % arguments.groups * size;
    const Sums *sums = reinterpret_cast<const Sums *>(arguments.sums) + frame * arguments.blocks * channels + first;
    const auto mean_of = [&](auto term) {
        float total = 0.0f;
#pragma unroll 8
        for (u32 index = threadIdx.x; index < arguments.blocks * size; index += WARP) {
            total += term(sums[index / size * channels + index % size], index / size);
        }
        return sum_lanes(total) / float(u64(arguments.pixels) * size);
    };
    const auto publish = [&](float *table, float value) {
        for (u32 channel = threadIdx.x; channel < size; channel += WARP) {
            table[frame * channels + first + channel] = value;
        }
    };

    float mean = 0.0f;
    if constexpr (THIS_PASS != Pass::Variance) {
        mean = mean_of([](Sums part, u32) { return part.values; });
        publish(arguments.means, mean);
    }
    if constexpr (THIS_PASS != Pass::Mean) {
        const float variance = mean_of([&](Sums part, u32 block) {
            const float pixels = float(pixels_of_block(arguments, block)), distance = part.values / pixels - mean;
            return THIS_PASS == Pass::Both ? fmaf(pixels * distance, distance, part.squares) : part.squares;
        });
        publish(arguments.inverses, 1.0f / sqrtf(variance + arguments.epsilon));
    }
}
