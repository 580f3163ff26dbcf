// The references' arithmetic, operation for operation: see `dipper_ops::math`.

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

