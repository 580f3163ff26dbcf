// The references' arithmetic, operation for operation: see `dipper_ops::math`.

// Rust's `f32::MIN`.
constexpr float LOWEST = -3.40282347e38f;

// Consecutive values that are loaded and stored together. Pairs must be aligned to 8 bytes, and fours to 16.
template <int COUNT> struct alignas(COUNT % 4 == 0 ? 16 : COUNT % 2 == 0 ? 8 : 4) Values {
    float values[COUNT];

    static DEVICE Values at(const float *source) {
        return *reinterpret_cast<const Values *>(source);
    }

    // `function(index)` for each index.
    template <typename Function> static DEVICE Values of(Function function) {
        Values result;
#pragma unroll
        for (int index = 0; index < COUNT; index++) {
            result.values[index] = function(index);
        }
        return result;
    }

    DEVICE float operator[](int index) const {
        return values[index];
    }

    DEVICE void store(float *target) const {
        *reinterpret_cast<Values *>(target) = *this;
    }
};

DEVICE float from_bf16(u32 bits) {
    return __uint_as_float(bits << 16);
}

// The sum of a warp's values, in every lane, in the order of `sum_lanes`.
DEVICE float sum_lanes(float value) {
#pragma unroll
    for (u32 half = WARP / 2; half > 0; half /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, half);
    }
    return value;
}

// `sum_lanes` of `COUNT` values at once, a power of two, with about one exchange for each: at every level a lane hands
// over half of its values and goes on with the others. `emit(index, sum)` is called in one lane for each.
template <u32 COUNT, u32 HALF = WARP / 2, typename Emit>
DEVICE void sum_lanes_of_each(const float (&values)[COUNT], Emit emit, u32 first = 0) {
    if constexpr (HALF == 0) {
#pragma unroll
        for (u32 index = 0; index < COUNT; index++) {
            emit(first + index, values[index]);
        }
    } else if constexpr (COUNT == 1) {
        float sum = values[0];
#pragma unroll
        for (u32 half = HALF; half > 0; half /= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, half);
        }
        if (threadIdx.x % (2 * HALF) == 0) {
            emit(first, sum);
        }
    } else {
        const bool is_upper = threadIdx.x & HALF;
        float kept[COUNT / 2];
#pragma unroll
        for (u32 index = 0; index < COUNT / 2; index++) {
            const float low = values[index], high = values[COUNT / 2 + index];
            kept[index] = (is_upper ? high : low) + __shfl_xor_sync(ALL_LANES, is_upper ? low : high, HALF);
        }
        sum_lanes_of_each<COUNT / 2, HALF / 2>(kept, emit, first + (is_upper ? COUNT / 2 : 0));
    }
}

DEVICE float largest_of_lanes(float value) {
#pragma unroll
    for (u32 half = WARP / 2; half > 0; half /= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, half));
    }
    return value;
}

// As Rust's `clamp`, which keeps a NaN.
DEVICE float clamped(float x, float least, float most) {
    return x < least ? least : x > most ? most : x;
}

constexpr float ROUNDER = 12582912.0f;

// Four values within ±127 rounded to signed bytes, `a` in the lowest.
DEVICE u32 pack_int8(float a, float b, float c, float d) {
    const auto pair = [](float low, float high) {
        return __byte_perm(__float_as_uint(low + ROUNDER), __float_as_uint(high + ROUNDER), 0x40);
    };
    return __byte_perm(pair(a, b), pair(c, d), 0x5410);
}

// e^x = power · (1 + fraction)
struct ExpParts {
    float power, fraction;
};

DEVICE ExpParts exp_parts(float x) {
    const float shifted = fmaf(x, 1.44269504088896340736f, ROUNDER), n = shifted - ROUNDER;
    const float r = fmaf(n, 2.1219444e-4f, fmaf(n, -355.0f / 512.0f, x));
    float series = fmaf(1.0f / 5040.0f, r, 1.0f / 720.0f);
    series = fmaf(fmaf(fmaf(fmaf(series, r, 1.0f / 120.0f), r, 1.0f / 24.0f), r, 1.0f / 6.0f), r, 0.5f);
    return {__uint_as_float((__float_as_uint(shifted) + 127u) << 23), fmaf(series, r * r, r)};
}

DEVICE float exact_exp(float x) {
    const ExpParts parts = exp_parts(clamped(x, -87.0f, 88.0f));
    return x < -87.0f ? 0.0f : parts.power * (1.0f + parts.fraction);
}

DEVICE float exact_tanh(float x) {
    const ExpParts parts = exp_parts(2.0f * clamped(x, -10.0f, 10.0f));
    const float exp_minus_one = fmaf(parts.power, parts.fraction, parts.power - 1.0f);
    return exp_minus_one / (exp_minus_one + 2.0f);
}

DEVICE float sigmoid(float x) {
    return 1.0f / (1.0f + exact_exp(-x));
}

DEVICE float silu(float x) {
    return x * sigmoid(x);
}

DEVICE float gelu_tanh(float x) {
    return x * sigmoid(x * fmaf(x * x, 0.071354814f, 1.5957692f));
}

DEVICE float gelu(float x) {
    const float z = fabsf(x) * 0.707106781186547524f, t = 1.0f / fmaf(z, 0.3275911f, 1.0f);
    float series = fmaf(fmaf(1.0614054f, t, -1.4531521f), t, 1.4214138f);
    series = fmaf(fmaf(series, t, -0.28449672f), t, 0.2548296f);
    const float tail = 0.5f * (series * t) * exact_exp(-(z * z));
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

DEVICE float sine_squared(float x) {
    const float turns = fmaf(x, 0.318309886183790672f, ROUNDER) - ROUNDER;
    const float r = clamped(fmaf(turns, 8.742278e-8f, fmaf(turns, -3.14159265358979324f, x)), -2.0f, 2.0f);
    const float square = r * r;
    float series = fmaf(fmaf(1.0f / 6227020800.0f, square, -1.0f / 39916800.0f), square, 1.0f / 362880.0f);
    series = fmaf(fmaf(fmaf(series, square, -1.0f / 5040.0f), square, 1.0f / 120.0f), square, -1.0f / 6.0f);
    const float sine = fmaf(series, square * r, r);
    return sine * sine;
}

DEVICE float softplus(float x) {
    const float t = exact_exp(-fabsf(x)), ratio = t / (2.0f + t), square = ratio * ratio;
    float series = fmaf(fmaf(fmaf(1.0f / 15.0f, square, 1.0f / 13.0f), square, 1.0f / 11.0f), square, 1.0f / 9.0f);
    series = fmaf(fmaf(series, square, 1.0f / 7.0f), square, 1.0f / 5.0f);
    series = fmaf(fmaf(series, square, 1.0f / 3.0f), square, 1.0f);
    return fmaf(2.0f * ratio, series, fmaxf(x, 0.0f));
}

// Given the sum of the squares of `count` values.
DEVICE float inverse_rms(float squares, u32 count, float epsilon) {
    return 1.0f / sqrtf(squares / float(count) + epsilon);
}

// `DeltaRule::inverse_length`, given the sum of the squares.
DEVICE float inverse_length(float squares) {
    return 1.0f / sqrtf(squares + 1e-6f);
}

// The logarithm of `DeltaRule::decay`.
DEVICE float log_decay(bool has_floor, float floor, float rate, float z) {
    return has_floor ? floor * sigmoid(rate * z) : -rate * softplus(z);
}

// `dipper_ops::operations::Activation`
struct Activation {
    enum Kind : u32 { Silu, GeluTanh, Situ } kind;
    float gate_cap, up_cap;

    DEVICE float operator()(float gate, float up) const {
        if (kind == Situ) {
            return gate_cap * exact_tanh(gate / gate_cap) * sigmoid(gate) * (up_cap * exact_tanh(up / up_cap));
        }
        return (kind == Silu ? silu(gate) : gelu_tanh(gate)) * up;
    }
};

// `dipper_ops::operations::Epilogue`
struct Epilogue {
    enum Kind : u32 { Store, Scale, Accumulate } kind;
    float factor;

    DEVICE void operator()(float sum, float &output) const {
        output = kind == Store ? sum : kind == Scale ? factor * sum : output + sum;
    }
};

// `dipper_ops::operations::Axis`, with the padding before the input and the number of outputs.
struct Axis {
    u32 length, taps, stride, dilation, padding, reflects, outputs;

    // The input that a tap meets, or −1 if it meets a zero.
    DEVICE int source(u32 output, u32 tap) const {
        const int position = int(output * stride + tap * dilation - padding), last = length - 1;
        if (position >= 0 && position <= last) {
            return position;
        }
        return !reflects ? -1 : position < 0 ? -position : last - (position - last);
    }
};

