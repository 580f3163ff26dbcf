// A part is one head's softmax over some positions: the weighted sum of their values, then the largest score as a power
// of two, which the weights are relative to, the sum of the weights, and padding.
constexpr u32 PART_TAIL = 4;

// The score of a position that a head does not see.
#define UNSEEN __uint_as_float(0xff800000u)

// Four channels of a part.
struct Merged {
    Values<4> sums;
    float largest, total;

    DEVICE Values<4> mean() const {
        const float inverse = 1.0f / total;
        return Values<4>::of([&](int index) { return sums[index] * inverse; });
    }

    DEVICE void store(float *part, u32 width, u32 channel) const {
        sums.store(part + channel);
        if (channel == 0) {
            part[width] = largest, part[width + 1] = total;
        }
    }
};

// Merges `count` parts of `width` channels that lie `stride` apart, from `channel` on.
DEVICE Merged merge(const float *parts, u32 stride, u32 count, u32 width, u32 channel) {
    Merged merged = {{}, LOWEST, 0.0f};
#pragma unroll 8
    for (u32 part = 0; part < count; ++part) {
        merged.largest = fmaxf(merged.largest, parts[part * stride + width]);
    }
#pragma unroll 8
    for (u32 part = 0; part < count; ++part) {
        const Values<2> tail = Values<2>::at(parts + part * stride + width);
        const Values<4> sums = Values<4>::at(parts + part * stride + channel);
        const float share = quick_exp2(tail[0] - merged.largest);
        merged.total = fmaf(share, tail[1], merged.total);
        merged.sums = Values<4>::of([&](int index) { return fmaf(share, sums[index], merged.sums[index]); });
    }
    return merged;
}
