// All of KDA between its projections, for a few rows. A block takes a head, and holds its state in registers: a warp
// has every `WARPS`th key channel, and a lane four value channels.

constexpr u32 WARPS = THREADS / WARP, WIDEST = 4 * WARP, OWN = WIDEST / WARPS;
static_assert(THREADS == 4 * WIDEST, "a thread prepares one channel of the query, key, value or decay");

// Reads four channels for each lane.
DEVICE Values<4> own_quad(const float *values) {
    return Values<4>::at(values + 4 * (threadIdx.x % WARP));
}

DEVICE float squares_of(Values<4> x) {
    return sum_lanes(fmaf(x[0], x[0], fmaf(x[1], x[1], fmaf(x[2], x[2], x[3] * x[3]))));
}

// Adds up `[WARPS, WIDEST]` sums.
DEVICE Values<4> sum_warps(const float *sums) {
    Values<4> total = {};
#pragma unroll
    for (u32 warp = 0; warp < WARPS; ++warp) {
        const Values<4> own = own_quad(sums + warp * WIDEST);
        total = Values<4>::of([&](int index) { return total[index] + own[index]; });
    }
    return total;
}

EAGER_KERNEL(kda_step, 1) {
    float *query = shared<float>(), *key = query + WIDEST, *value = key + WIDEST, *decay = value + WIDEST;
    float *predictions = decay + WIDEST, *outputs = predictions + WARPS * WIDEST;
    const u32 width = arguments.width, head = blockIdx.x, channels = gridDim.x * width;
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const bool has_quad = 4 * lane < width;
    float *stored = arguments.state + (u64(head) * width + warp) * width + 4 * lane;

    const u32 role = threadIdx.x / WIDEST, channel = head * width + threadIdx.x % WIDEST;
    const bool has_channel = threadIdx.x % WIDEST < width, convolves = has_channel && role < 3;
    const float *source = arguments.sources[role].input + channel;
    const float *taps = arguments.sources[role].parameters + channel * (role < 3 ? TAPS : 1);
    float *history = arguments.history + u64(role) * (TAPS - 1) * channels + channel;

    release_next();
#pragma unroll
    for (u32 index = 0; index < OWN; ++index) {
        if (has_quad && index * WARPS + warp < width) {
            prefetch(stored + index * WARPS * width);
        }
    }
    if (has_channel) {
        prefetch(taps), prefetch(arguments.log_rate + head), prefetch(arguments.norm + threadIdx.x % WIDEST);
    }
    for (u32 tap = 0; convolves && tap < TAPS - 1; ++tap) {
        prefetch(history + u64(tap) * channels);
    }
    await_previous();

    Values<4> state[OWN] = {};
#pragma unroll
    for (u32 index = 0; index < OWN; ++index) {
        if (has_quad && index * WARPS + warp < width) {
            state[index] = Values<4>::at(stored + index * WARPS * width);
        }
    }
#pragma unroll 1
    for (u32 row = 0; row < arguments.rows; ++row) {
        const u64 first = u64(row) * channels;
        const float strength = arguments.strength[row * gridDim.x + head];
        float prepared = 0.0f;
        if (convolves) {
            float window[TAPS], factors[TAPS];
#pragma unroll
            for (u32 tap = 0; tap < TAPS; ++tap) {
                window[tap] = tap < TAPS - 1 ? history[u64(tap) * channels] : source[first];
                factors[tap] = taps[tap];
            }
#pragma unroll
            for (u32 tap = 0; tap < TAPS; ++tap) {
                prepared = fmaf(factors[tap], window[tap], prepared);
                if (tap > 0) {
                    history[u64(tap - 1) * channels] = window[tap];
                }
            }
            prepared = silu(prepared);
        } else if (has_channel) {
            const float rate = exact_exp(arguments.log_rate[head]);
            prepared = exact_exp(log_decay(arguments.has_floor, arguments.floor, rate, source[first] + taps[0]));
        }
        query[threadIdx.x] = prepared;
        __syncthreads();

        const float key_scale = inverse_length(squares_of(own_quad(key)));
        Values<4> sums = {};
#pragma unroll
        for (u32 index = 0; index < OWN; ++index) {
            const u32 own = index * WARPS + warp;
            state[index] = Values<4>::of([&](int column) { return state[index][column] * decay[own]; });
            sums = Values<4>::of([&](int column) { return fmaf(state[index][column], key[own], sums[column]); });
        }
        sums.store(predictions + warp * WIDEST + 4 * lane);
        __syncthreads();

        const Values<4> predicted = sum_warps(predictions), wanted = own_quad(value);
        const float rate = sigmoid(strength) * key_scale;
        const auto correction =
            Values<4>::of([&](int column) { return rate * (wanted[column] - key_scale * predicted[column]); });
        sums = {};
#pragma unroll
        for (u32 index = 0; index < OWN; ++index) {
            const u32 own = index * WARPS + warp;
            state[index] =
                Values<4>::of([&](int column) { return fmaf(key[own], correction[column], state[index][column]); });
            sums = Values<4>::of([&](int column) { return fmaf(state[index][column], query[own], sums[column]); });
        }
        sums.store(outputs + warp * WIDEST + 4 * lane);
        const float query_scale = inverse_length(squares_of(own_quad(query))) / sqrtf(float(width));
        __syncthreads();

        if (warp == 0) {
            const u64 place = first + head * width + 4 * lane;
            Values<4> gate = {}, norm = {};
            if (has_quad) {
                gate = Values<4>::at(arguments.gate + place), norm = own_quad(arguments.norm);
            }
            const Values<4> summed = sum_warps(outputs);
            const auto output = Values<4>::of([&](int column) { return summed[column] * query_scale; });
            const float inverse = inverse_rms(squares_of(output), width, arguments.epsilon);
            if (has_quad) {
                const auto gated = [&](int at) { return output[at] * inverse * norm[at] * sigmoid(gate[at]); };
                Values<4>::of(gated).store(arguments.output + place);
            }
        }
    }
#pragma unroll
    for (u32 index = 0; index < OWN; ++index) {
        if (has_quad && index * WARPS + warp < width) {
            state[index].store(stored + index * WARPS * width);
        }
    }
}
