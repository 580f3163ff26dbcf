// A warp turns one head of the query or the key, after any norm of the `run` channels that it lies in. The blocks along
// y take a row.
EAGER_KERNEL(rotate_and_cache, 1) {
    const u32 half = arguments.half, lane = threadIdx.x % WARP;
    const u32 channel = (blockIdx.x * THREADS + threadIdx.x) / WARP * 2 * half;
    const bool is_key = channel >= arguments.parts[0].width;
    const auto &part = arguments.parts[is_key];
    const u32 first = is_key ? channel - arguments.parts[0].width : channel, skipped = first % part.run;
    const u64 head = u64(blockIdx.y) * part.width + first;
    const float *input = part.input + head, *angles = arguments.angles + blockIdx.y * 2 * half;
    release_next();
    if (part.norm && 8 * lane < 2 * half) {
        prefetch(part.norm + skipped + 8 * lane);
    }
    await_previous();
    if (first >= part.width) {
        return;
    }

    float factor = 1.0f;
    if (part.norm) {
        const float *run = input - skipped;
        float squares = 0.0f;
#pragma unroll 4
        for (u32 index = lane; index < part.run; index += WARP) {
            squares = fmaf(run[index], run[index], squares);
        }
        factor = inverse_rms(sum_lanes(squares), part.run, part.epsilon);
    }
    for (u32 pair = lane; pair < half; pair += WARP) {
        const auto normalised = [&](u32 at) {
            return part.norm ? input[at] * factor * part.norm[skipped + at] : input[at];
        };
        const float real = normalised(pair), imaginary = normalised(pair + half);
        const float cosine = angles[pair], sine = angles[pair + half];
        const float turned[2] = {real * cosine - imaginary * sine, imaginary * cosine + real * sine};
        const u64 place = head + pair;
        if (is_key) {
            const float value[2] = {arguments.value[place], arguments.value[place + half]};
            arguments.values[place] = value[0], arguments.values[place + half] = value[1];
            arguments.keys[place] = turned[0], arguments.keys[place + half] = turned[1];
        }
        part.target[place] = turned[0], part.target[place + half] = turned[1];
    }
}
