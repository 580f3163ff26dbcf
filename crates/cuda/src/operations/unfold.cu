// A warp takes up to `SPAN` channels of an output position. Tiles of 32 channels and 32 taps pass through shared
// memory, since the input has its channels side by side and the output its taps.
KERNEL(unfold) {
    constexpr u32 BATCH = 8;
    __shared__ float tiles[THREADS / WARP][WARP][WARP + 1];
    const u32 lane = threadIdx.x % WARP, item = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (item >= arguments.items) {
        return;
    }
    auto &tile = tiles[threadIdx.x / WARP];
    const Axis &time = arguments.time, &height = arguments.height, &width = arguments.width;
    const u32 taps = time.taps * height.taps * width.taps, parts = (arguments.channels + SPAN - 1) / SPAN;
    const u32 row = item / parts, start = item % parts * SPAN, end = min(start + SPAN, arguments.channels);
    const u64 position = arguments.first + row, line = position / width.outputs;

    for (u32 first_tap = 0; first_tap < taps; first_tap += WARP) {
        const u32 count = min(WARP, taps - first_tap), tap = first_tap + min(lane, count - 1);
        const int frame = time.source(line / height.outputs, tap / width.taps / height.taps);
        const int y = height.source(line % height.outputs, tap / width.taps % height.taps);
        const int x = width.source(position % width.outputs, tap % width.taps);
        const u64 source = (frame | y | x) < 0 ? ~0ull : (u64(frame) * height.length + y) * width.length + x;
        // Dividing by `count` through this factor is exact for all indices below 2¹¹.
        const u32 reciprocal = 65535 / count + 1;

        for (u32 first_channel = start; first_channel < end; first_channel += WARP) {
            const u32 channels = min(WARP, end - first_channel);
            const float *input = arguments.input + first_channel + lane;
            __syncwarp();
            for (u32 first = 0; first < count; first += BATCH) {
                const auto values = Values<BATCH>::of([&](u32 index) {
                    const u64 from = __shfl_sync(ALL_LANES, source, first + index);
                    return lane < channels && from != ~0ull ? input[from * arguments.channels] : 0.0f;
                });
#pragma unroll
                for (u32 index = 0; index < BATCH; index++) {
                    tile[lane][first + index] = values[index];
                }
            }
            __syncwarp();
            const u64 corner = (u64(row) * arguments.channels + first_channel) * taps + first_tap;
            for (u32 index = lane; index < channels * count; index += WARP) {
                const u32 channel = index * reciprocal >> 16, own_tap = index - channel * count;
                const u64 place = corner + (channel * taps + own_tap);
                if constexpr (ROUNDS) {
                    const float value = tile[channel][own_tap];
                    const float lost = value - from_bf16(pack_bf16(value, 0.0f));
                    const u32 rounded = pack_bf16(arguments.is_rest ? lost : value, 0.0f);
                    static_cast<u16 *>(arguments.output)[place] = u16(rounded);
                } else {
                    static_cast<float *>(arguments.output)[place] = tile[channel][own_tap];
                }
            }
        }
    }
}
