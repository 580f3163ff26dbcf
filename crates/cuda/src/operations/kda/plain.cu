// `HELD` is the width of a head whose state stays in registers, or 0 if it stays in memory.
KERNEL(delta_rule) {
    const u32 head = blockIdx.x, heads = gridDim.x, width = HELD ? HELD : arguments.width, lane = threadIdx.x % WARP;
    // [prepared, width] each, then [prepared]
    float *queries = shared<float>(), *keys = queries + arguments.prepared * width;
    float *decays = keys + arguments.prepared * width, *strengths = decays + arguments.prepared * width;
    float *state = arguments.state + u64(head) * width * width;
    const float rate = exact_exp(arguments.log_rate[head]);

    float held[HELD ? HELD : 1];
    if (HELD && threadIdx.x < width) {
#pragma unroll
        for (int line = 0; line < HELD; line++) {
            held[line] = state[line * width + threadIdx.x];
        }
    }

    for (u32 first = 0; first < arguments.rows; first += arguments.prepared) {
        const u32 rows = min(arguments.prepared, arguments.rows - first);
        const auto place = [&](u32 row) { return u64(first + row) * heads + head; };
        __syncthreads();
        for (u32 row = threadIdx.x / WARP; row < rows; row += THREADS / WARP) {
            const float *query = arguments.query + place(row) * width, *key = arguments.key + place(row) * width;
            float query_squares = 0.0f, key_squares = 0.0f;
            for (u32 channel = lane; channel < width; channel += WARP) {
                query_squares = fmaf(query[channel], query[channel], query_squares);
                key_squares = fmaf(key[channel], key[channel], key_squares);
            }
            const float query_factor = inverse_length(sum_lanes(query_squares)) / sqrtf(float(width));
            const float key_factor = inverse_length(sum_lanes(key_squares));
            for (u32 channel = lane; channel < width; channel += WARP) {
                const float z =
                    arguments.decay_input[place(row) * width + channel] + arguments.decay_bias[head * width + channel];
                decays[row * width + channel] = exact_exp(log_decay(arguments.has_floor, arguments.floor, rate, z));
                queries[row * width + channel] = query[channel] * query_factor;
                keys[row * width + channel] = key[channel] * key_factor;
            }
            if (lane == 0) {
                strengths[row] = sigmoid(arguments.strength[place(row)]);
            }
        }
        __syncthreads();

        for (u32 column = threadIdx.x; column < width; column += THREADS) {
            const auto cell = [&](u32 line) -> float & {
                return HELD ? held[line] : state[u64(line) * width + column];
            };
            for (u32 row = 0; row < rows; row++) {
                const float *query = queries + row * width, *key = keys + row * width, *decay = decays + row * width;
                float *value = arguments.value + place(row) * width + column;
                const float wanted = *value;
                float predicted = 0.0f, result = 0.0f;
#pragma unroll
                for (u32 line = 0; line < width; line++) {
                    predicted = fmaf(cell(line) *= decay[line], key[line], predicted);
                }
                const float correction = strengths[row] * (wanted - predicted);
#pragma unroll
                for (u32 line = 0; line < width; line++) {
                    result = fmaf(cell(line) = fmaf(key[line], correction, cell(line)), query[line], result);
                }
                *value = result;
            }
        }
    }

    if (HELD && threadIdx.x < width) {
#pragma unroll
        for (int line = 0; line < HELD; line++) {
            state[line * width + threadIdx.x] = held[line];
        }
    }
}
