// A block takes one head through its rows, `CHUNK` at a time. With S the state at a chunk's start and D(s, t) the
// product of the decays of rows s + 1 to t, a row's correction u and its output o are
//
//     u[t] = strength[t] · (v[t] − Sᵀ(D(−1, t) k[t]) − Σ_{s<t} (k[t] · D(s, t) k[s]) u[s])
//     o[t] = Sᵀ(D(−1, t) q[t]) + Σ_{s≤t} (q[t] · D(s, t) k[s]) u[s]
//
// and the chunk leaves D(−1, last) S + Σ (D(s, last) k[s]) ⊗ u[s]. Decays are only ever multiplied, so the strongest
// overflows nothing. Products with the state run on tensor cores, each factor as the sum of two BF16 values.

constexpr u32 CHUNK = 16, SLICES = WIDTH / 8;
// With one tap there are no convolutions, norm or gate: it is the rule alone.
constexpr bool IS_FUSED = TAPS > 1;

// `[rounded or the rest, row, channel]`
typedef u16 SplitRows[2][CHUNK][WIDTH + 8];

struct Chunk {
    float query[CHUNK][WIDTH], key[CHUNK][WIDTH], value[CHUNK][WIDTH], decay[CHUNK][WIDTH];
    // D(−1, t), and a copy of its last row that outlasts the next chunk's arrival.
    float decayed[CHUNK][WIDTH], whole_decay[WIDTH];
    // Both start as the state's part in them.
    float corrections[CHUNK][WIDTH + 4], outputs[CHUNK][WIDTH + 4];
    // `[key or query, t, s]`: the inner products, for s ≤ t.
    float overlaps[2][CHUNK][CHUNK], strength[CHUNK];
    // The keys and queries that read the state, and the keys that write it.
    SplitRows reading[2], writing;
};
static_assert(sizeof(Chunk) == SHARED_BYTES);

// A warp's 16 value channels of the transposed state, as the sums of products.
typedef float State[WIDTH / 8][4];

DEVICE float quick_exp(float x) {
    return quick_exp2(1.44269504f * x);
}

DEVICE float quick_sigmoid(float x) {
    return quick_inverse(1.0f + quick_exp(-x));
}

DEVICE float sum_slices(float value) {
#pragma unroll
    for (u32 half = SLICES / 2; half > 0; half /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, half);
    }
    return value;
}

// One channel of a tensor, read a chunk ahead, and its convolution.
struct Channel {
    const float *source;
    float ahead[CHUNK], taps[TAPS], window[TAPS];

    // Also writes the new history, since there are more rows than taps.
    DEVICE void begin_convolution(const float *all_taps, float *history, u32 channel, u32 width, u32 rows) {
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            taps[tap] = all_taps[channel * TAPS + tap];
            if (tap > 0) {
                window[tap] = history[(tap - 1) * width + channel];
                history[(tap - 1) * width + channel] = source[u64(rows - TAPS + tap) * width];
            }
        }
    }

    // Rows past the end repeat the last.
    DEVICE void fetch(u32 first, u32 width, u32 rows) {
        const float *start = source + u64(first) * width;
#pragma unroll
        for (u32 row = 0; row < CHUNK; row++) {
            ahead[row] = start[min(row, rows - 1 - first) * width];
        }
    }

    DEVICE void convolve(float (&target)[CHUNK][WIDTH]) {
#pragma unroll
        for (u32 row = 0; row < CHUNK; row++) {
            float sum = 0.0f;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) {
                window[tap] = tap + 1 < TAPS ? window[(tap + 1) % TAPS] : ahead[row];
                sum = fmaf(taps[tap], window[tap], sum);
            }
            target[row][threadIdx.x % WIDTH] = IS_FUSED ? sum * quick_sigmoid(sum) : ahead[row];
        }
    }
};

// Rows from `count` on decay nothing.
DEVICE void find_decays(Chunk &chunk, const Arguments &arguments, const Channel &input, float bias, float rate,
                        u32 count) {
    float logarithms[CHUNK], product = 1.0f;
    if (arguments.has_floor) {
#pragma unroll
        for (u32 row = 0; row < CHUNK; row++) {
            logarithms[row] = arguments.floor * quick_sigmoid(rate * (input.ahead[row] + bias));
        }
    } else {
#pragma unroll
        for (u32 row = 0; row < CHUNK; row++) {
            const float z = input.ahead[row] + bias;
            logarithms[row] = -rate * (fmaxf(z, 0.0f) + log1pf(quick_exp(-fabsf(z))));
        }
    }
#pragma unroll
    for (u32 row = 0; row < CHUNK; row++) {
        const float decay = row < count ? quick_exp(logarithms[row]) : 1.0f;
        chunk.decay[row][threadIdx.x % WIDTH] = decay;
        chunk.decayed[row][threadIdx.x % WIDTH] = product *= decay;
    }
}

// A thread's slice of a row is four channels from each half.
typedef float Slice[2][4];

DEVICE u32 slice_start(u32 half) {
    return half * WIDTH / 2 + threadIdx.x % SLICES * 4;
}

DEVICE void load_slice(Slice &slice, const float *row) {
    load_floats(slice[0], row + slice_start(0));
    load_floats(slice[1], row + slice_start(1));
}

DEVICE float dot_slices(const Slice &left, const Slice &right) {
    float sum = 0.0f;
#pragma unroll
    for (u32 at = 0; at < 8; at++) {
        sum = fmaf(left[at / 4][at % 4], right[at / 4][at % 4], sum);
    }
    return sum;
}

DEVICE void multiply_slices(Slice &target, const Slice &factors) {
#pragma unroll
    for (u32 at = 0; at < 8; at++) {
        target[at / 4][at % 4] *= factors[at / 4][at % 4];
    }
}

DEVICE void store_split(SplitRows &target, const Slice &slice) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        uint2 rounded, rest;
        split_pair(slice[half][0], slice[half][1], rounded.x, rest.x);
        split_pair(slice[half][2], slice[half][3], rounded.y, rest.y);
        *reinterpret_cast<uint2 *>(&target[0][threadIdx.x / SLICES][slice_start(half)]) = rounded;
        *reinterpret_cast<uint2 *>(&target[1][threadIdx.x / SLICES][slice_start(half)]) = rest;
    }
}

// Scales each key and query to its length.
DEVICE void normalise(Chunk &chunk) {
    const u32 row = threadIdx.x / SLICES;
    Slice slices[2], decayed;
    load_slice(slices[0], chunk.key[row]);
    load_slice(slices[1], chunk.query[row]);
    load_slice(decayed, chunk.decayed[row]);
#pragma unroll
    for (u32 side = 0; side < 2; side++) {
        const float factor = rsqrtf((sum_slices(dot_slices(slices[side], slices[side])) + 1e-6f) * (side ? WIDTH : 1));
        multiply_slices(slices[side], {{factor, factor, factor, factor}, {factor, factor, factor, factor}});
        store_floats((side ? chunk.query : chunk.key)[row] + slice_start(0), slices[side][0]);
        store_floats((side ? chunk.query : chunk.key)[row] + slice_start(1), slices[side][1]);
        multiply_slices(slices[side], decayed);
        store_split(chunk.reading[side], slices[side]);
    }
}

// Carries each key through the later rows' decays, past their keys and queries, to the end of the chunk.
DEVICE void find_overlaps(Chunk &chunk) {
    constexpr u32 BATCH = SLICES / 2;
    const u32 own = threadIdx.x / SLICES, slice = threadIdx.x % SLICES;
    Slice carried, other;
    load_slice(carried, chunk.key[own]);
    for (u32 first = threadIdx.x / WARP * WARP / SLICES / BATCH * BATCH; first < CHUNK; first += BATCH) {
        float sums[SLICES];
#pragma unroll
        for (u32 at = 0; at < BATCH; at++) {
            load_slice(other, chunk.decay[first + at]);
            if (first + at > own) {
                multiply_slices(carried, other);
            }
            load_slice(other, chunk.key[first + at]);
            sums[at] = dot_slices(carried, other);
            load_slice(other, chunk.query[first + at]);
            sums[BATCH + at] = dot_slices(carried, other);
        }
        // Each round halves the sums that a lane answers for, until slice `i` has the whole of sum `i`.
#pragma unroll
        for (u32 half = BATCH; half > 0; half /= 2) {
#pragma unroll
            for (u32 at = 0; at < BATCH; at++) {
                if (at < half) {
                    const float low = sums[at], high = sums[at + half];
                    sums[at] =
                        (slice & half ? high : low) + __shfl_xor_sync(ALL_LANES, slice & half ? low : high, half);
                }
            }
        }
        chunk.overlaps[slice / BATCH][first + slice % BATCH][own] = sums[0];
    }
    store_split(chunk.writing, carried);
    if (threadIdx.x < WIDTH) {
        chunk.whole_decay[threadIdx.x] = chunk.decayed[CHUNK - 1][threadIdx.x];
    }
}

// Of the four products of two sums, the smallest is left out.
DEVICE void multiply_split(float (&sums)[4], const u32 (&left)[2][4], const u32 (&right)[2][4], u32 half) {
    multiply_bf16(sums, left[1], right[0][2 * half], right[0][2 * half + 1]);
    multiply_bf16(sums, left[0], right[1][2 * half], right[1][2 * half + 1]);
    multiply_bf16(sums, left[0], right[0][2 * half], right[0][2 * half + 1]);
}

// The value channel of a lane's sum `at`.
DEVICE u32 value_channel(u32 at) {
    return threadIdx.x / WARP * 16 + at / 2 % 2 * 8 + threadIdx.x % WARP / 4;
}

DEVICE void read_state(Chunk &chunk, const State &state) {
    const u32 lane = threadIdx.x % WARP;
    float sums[2][2][4] = {};
#pragma unroll
    for (u32 step = 0; step < WIDTH / 16; step++) {
        u32 left[2][4], right[2][4];
#pragma unroll
        for (u32 at = 0; at < 4; at++) {
            const float *pair = state[2 * step + at / 2] + at % 2 * 2;
            split_pair(pair[0], pair[1], left[0][at], left[1][at]);
        }
#pragma unroll
        for (u32 side = 0; side < 2; side++) {
            const u32 row = lane / 16 * 8 + lane % 8, channel = 16 * step + lane / 8 % 2 * 8;
            load_matrices(right[0], &chunk.reading[side][0][row][channel]);
            load_matrices(right[1], &chunk.reading[side][1][row][channel]);
            multiply_split(sums[side][0], left, right, 0);
            multiply_split(sums[side][1], left, right, 1);
        }
    }
#pragma unroll
    for (u32 at = 0; at < 8; at++) {
        const u32 row = at / 4 * 8 + lane % 4 * 2 + at % 2;
        chunk.corrections[row][value_channel(at)] = sums[0][at / 4][at % 4];
        chunk.outputs[row][value_channel(at)] = sums[1][at / 4][at % 4];
    }
}

// A thread takes one value channel down the rows.
DEVICE void substitute(Chunk &chunk) {
    float corrections[CHUNK], outputs[CHUNK];
#pragma unroll
    for (u32 row = 0; row < CHUNK; row++) {
        float keys[CHUNK], queries[CHUNK];
        load_floats(keys, chunk.overlaps[0][row]);
        load_floats(queries, chunk.overlaps[1][row]);
        float error = chunk.value[row][threadIdx.x] - chunk.corrections[row][threadIdx.x];
        outputs[row] = chunk.outputs[row][threadIdx.x];
#pragma unroll
        for (u32 earlier = 0; earlier < CHUNK; earlier++) {
            if (earlier < row) {
                error = fmaf(-keys[earlier], corrections[earlier], error);
                outputs[row] = fmaf(queries[earlier], corrections[earlier], outputs[row]);
            }
        }
        corrections[row] = chunk.strength[row] * error;
        outputs[row] = fmaf(queries[row], corrections[row], outputs[row]);
    }
#pragma unroll
    for (u32 row = 0; row < CHUNK; row++) {
        chunk.corrections[row][threadIdx.x] = corrections[row];
        chunk.outputs[row][threadIdx.x] = outputs[row];
    }
}

DEVICE void write_state(const Chunk &chunk, State &state) {
    const u32 lane = threadIdx.x % WARP;
    u32 left[2][4], right[2][4];
#pragma unroll
    for (u32 at = 0; at < 4; at++) {
        const u32 row = at / 2 * 8 + lane % 4 * 2, channel = value_channel(2 * at);
        split_pair(chunk.corrections[row][channel], chunk.corrections[row + 1][channel], left[0][at], left[1][at]);
    }
#pragma unroll
    for (u32 eight = 0; eight < WIDTH / 8; eight++) {
        if (eight % 2 == 0) {
            load_transposed_matrices(right[0], &chunk.writing[0][lane % 16][8 * eight + lane / 16 * 8]);
            load_transposed_matrices(right[1], &chunk.writing[1][lane % 16][8 * eight + lane / 16 * 8]);
        }
        // Tensor cores cut their sums short, which would add up in the state over a long prompt.
        float change[4] = {}, decays[2];
        multiply_split(change, left, right, eight % 2);
        load_floats(decays, chunk.whole_decay + 8 * eight + lane % 4 * 2);
#pragma unroll
        for (u32 at = 0; at < 4; at++) {
            state[eight][at] = fmaf(state[eight][at], decays[at % 2], change[at]);
        }
    }
}

// Writes a thread's channels of one row, which lie `SLICES` apart.
DEVICE void write_output(const Chunk &chunk, const Arguments &arguments, const float (&gates)[8], u64 offset,
                         bool is_real) {
    float values[8], squares = 0.0f;
#pragma unroll
    for (u32 at = 0; at < 8; at++) {
        values[at] = chunk.outputs[threadIdx.x / SLICES][threadIdx.x % SLICES + at * SLICES];
        squares = fmaf(values[at], values[at], squares);
    }
    if constexpr (IS_FUSED) {
        const float inverse = rsqrtf(sum_slices(squares) / WIDTH + arguments.epsilon);
#pragma unroll
        for (u32 at = 0; at < 8; at++) {
            values[at] *= inverse * arguments.norm[threadIdx.x % SLICES + at * SLICES] * quick_sigmoid(gates[at]);
        }
    }
#pragma unroll
    for (u32 at = 0; at < 8; at++) {
        if (is_real) {
            arguments.output[offset + at * SLICES] = values[at];
        }
    }
}

KERNEL(kda_chunked) {
    Chunk &chunk = *shared<Chunk>();
    const u32 head = blockIdx.x, width = gridDim.x * WIDTH, rows = arguments.rows;
    State state;
    const auto stored = [&](u32 at) -> float & {
        return arguments
            .state[(u64(head) * WIDTH + at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2) * WIDTH + value_channel(at)];
    };
#pragma unroll
    for (u32 at = 0; at < WIDTH / 2; at++) {
        state[at / 4][at % 4] = stored(at);
    }

    // Half the threads bring a channel of the query and the value, and half of the key and the decay.
    const bool has_key = threadIdx.x >= WIDTH;
    const u32 channel = head * WIDTH + threadIdx.x % WIDTH;
    Channel upper = {(has_key ? arguments.key : arguments.query) + channel};
    Channel lower = {(has_key ? arguments.decay_input : arguments.value) + channel};
    if constexpr (IS_FUSED) {
        const u32 kept = (TAPS - 1) * width;
        upper.begin_convolution(has_key ? arguments.key_taps : arguments.query_taps, arguments.history + has_key * kept,
                                channel, width, rows);
        if (!has_key) {
            lower.begin_convolution(arguments.value_taps, arguments.history + 2 * kept, channel, width, rows);
        }
    }
    const float bias = arguments.decay_bias[channel], rate = exact_exp(arguments.log_rate[head]);
    float strength;
    const auto fetch = [&](u32 first) {
        upper.fetch(first, width, rows);
        lower.fetch(first, width, rows);
        strength = arguments.strength[u64(min(first + threadIdx.x % CHUNK, rows - 1)) * gridDim.x + head];
    };
    fetch(0);

    for (u32 first = 0; first < rows; first += CHUNK) {
        upper.convolve(has_key ? chunk.key : chunk.query);
        if (has_key) {
            find_decays(chunk, arguments, lower, bias, rate, rows - first);
        } else {
            lower.convolve(chunk.value);
        }
        if (threadIdx.x < CHUNK) {
            chunk.strength[threadIdx.x] = first + threadIdx.x < rows ? quick_sigmoid(strength) : 0.0f;
        }
        if (first + CHUNK < rows) {
            fetch(first + CHUNK);
        }
        const u32 row = first + threadIdx.x / SLICES;
        const u64 offset = u64(min(row, rows - 1)) * width + head * WIDTH + threadIdx.x % SLICES;
        float gates[8];
#pragma unroll
        for (u32 at = 0; at < 8; at++) {
            gates[at] = IS_FUSED ? arguments.gate[offset + at * SLICES] : 0.0f;
        }
        __syncthreads();
        normalise(chunk);
        __syncthreads();
        find_overlaps(chunk);
        read_state(chunk, state);
        __syncthreads();
        if (!has_key) {
            substitute(chunk);
        }
        __syncthreads();
        write_state(chunk, state);
        write_output(chunk, arguments, gates, offset, row < rows);
    }
#pragma unroll
    for (u32 at = 0; at < WIDTH / 2; at++) {
        stored(at) = state[at / 4][at % 4];
    }
}
