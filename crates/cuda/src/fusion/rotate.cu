// A thread turns one pair of channels of the query or the key. The blocks along y take a row.
KERNEL(rotate_and_cache) {
    const u32 half = arguments.half, index = blockIdx.x * THREADS + threadIdx.x;
    const bool is_key = 2 * index >= arguments.query_width;
    const u32 pair = is_key ? index - arguments.query_width / 2 : index;
    const u32 width = is_key ? arguments.key_width : arguments.query_width;
    if (2 * pair >= width) {
        return;
    }
    const u64 place = u64(blockIdx.y) * width + pair / half * 2 * half + pair % half;
    const float *angle = arguments.angles + blockIdx.y * 2 * half + pair % half;
    float *target = (is_key ? arguments.key : arguments.query) + place;
    const float real = target[0], imaginary = target[half], cosine = angle[0], sine = angle[half];
    const float turned[2] = {real * cosine - imaginary * sine, imaginary * cosine + real * sine};
    if (is_key) {
        const float value[2] = {arguments.value[place], arguments.value[place + half]};
        arguments.values[place] = value[0], arguments.values[place + half] = value[1];
        arguments.keys[place] = turned[0], arguments.keys[place + half] = turned[1];
    }
    target[0] = turned[0], target[half] = turned[1];
}
