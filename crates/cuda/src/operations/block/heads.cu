// A block makes one row's queries, keys or values, as `blockIdx.y` says, perhaps in place. `LANES` neighbouring lanes
// share a head, and each has `RUN` channels, so that a lane's partners in the rotation all lie in one other lane.

// The heads that a thread loads before it works on any.
constexpr u32 DEPTH = 4, AT_ONCE = THREADS / LANES;

KERNEL(make_heads) {
    const u32 part = blockIdx.y, heads = part == 0 ? arguments.heads : arguments.key_heads;
    const auto own = [&](auto query, auto key, auto value) { return part == 0 ? query : part == 1 ? key : value; };
    const u32 first = threadIdx.x % LANES * RUN, pairs = part < 2 ? arguments.pairs : 0;
    const bool is_real = first < arguments.width, is_normalised = arguments.is_normalised && part < 2;
    const u16 *source = own(arguments.query_source, arguments.key_source, arguments.value_source);
    u16 *target = own(arguments.query_target, arguments.key_target, arguments.value_target);
    source += u64(blockIdx.x) * heads * arguments.source_stride + first;
    target += u64(blockIdx.x) * heads * arguments.target_stride + first;
    const float *bias = own(arguments.query_bias, arguments.key_bias, arguments.value_bias);
    const float *gain = own(arguments.query_gain, arguments.key_gain, static_cast<const float *>(nullptr));
    const float epsilon = own(arguments.query_epsilon, arguments.key_epsilon, 0.0f);

    float gains[RUN], cosines[RUN], sines[RUN];
#pragma unroll
    for (int at = 0; at < RUN; at++) {
        gains[at] = 1.0f, cosines[at] = 1.0f, sines[at] = 0.0f;
    }
    if (gain && is_real) {
        load_floats(gains, gain + first);
    }
    const bool is_low = first < pairs, is_turned = first < 2 * pairs;
    if (is_turned) {
        const float *angles = arguments.angles + u64(blockIdx.x) * 2 * pairs + (is_low ? first : first - pairs);
        load_floats(cosines, angles);
        load_floats(sines, angles + pairs);
    }
    const u32 partner = threadIdx.x % WARP + (is_low ? pairs / RUN : is_turned ? -(pairs / RUN) : 0);
    const float factor = own(arguments.query_factor, 1.0f, 1.0f);
#pragma unroll
    for (int at = 0; at < RUN; at++) {
        cosines[at] *= factor;
        sines[at] *= is_low ? -factor : factor;
    }

    for (u32 start = 0; start < heads; start += DEPTH * AT_ONCE) {
        float values[DEPTH][RUN] = {};
#pragma unroll
        for (u32 depth = 0; depth < DEPTH; depth++) {
            const u32 head = start + depth * AT_ONCE + threadIdx.x / LANES;
            if (is_real && head < heads) {
                load_bf16(values[depth], source + head * arguments.source_stride);
            }
        }
#pragma unroll
        for (u32 depth = 0; depth < DEPTH; depth++) {
            const u32 head = start + depth * AT_ONCE + threadIdx.x / LANES;
            float(&run)[RUN] = values[depth];
            if (is_real && head < heads) {
                add_bias_piece(run, bias, head * arguments.source_stride + first);
            }
            float squares = 0.0f;
            for (const float value : run) {
                squares = fmaf(value, value, squares);
            }
#pragma unroll
            for (u32 half = LANES / 2; half > 0; half /= 2) {
                squares += __shfl_xor_sync(ALL_LANES, squares, half);
            }
            const float inverse = is_normalised ? rsqrtf(fmaf(squares, arguments.inverse_width, epsilon)) : 1.0f;
#pragma unroll
            for (int at = 0; at < RUN; at++) {
                const float value = run[at] * inverse * gains[at];
                run[at] = fmaf(__shfl_sync(ALL_LANES, value, partner), sines[at], value * cosines[at]);
            }
            if (is_real && head < heads) {
                store_bf16(target + head * arguments.target_stride, run);
            }
        }
    }
}
