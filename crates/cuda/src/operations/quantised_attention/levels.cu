// A block finds a head's `Levels` from its moments, and a thread those of one channel.
//
// None of them changes the result. A vector that all keys share adds the same to all of a row's scores, the queries'
// factor undoes the keys', and the values' mean and factor are undone in the output.

// The most that a channel's balance may differ from the head's usual one, as a power of two. Otherwise one huge key
// would make its channel so large in every query that the others were rounded away.
constexpr float MOST_BALANCE = 4.0f;

KERNEL(attention_levels) {
    __shared__ float balances_of_warps[CHANNELS / WARP];
    const u32 channel = threadIdx.x;
    const Moments *moments = static_cast<const Moments *>(arguments.moments) + channel;
    Levels &levels = static_cast<Levels *>(arguments.levels)[blockIdx.x];
    float spreads[3], poison = 0.0f;
#pragma unroll
    for (u32 part = 0; part < 3; part++) {
        Moments all = Moments::none();
#pragma unroll 8
        for (u32 share = 0; share < SHARES; share++) {
            all.merge(moments[((blockIdx.x * 3 + part) * SHARES + share) * CHANNELS]);
        }
        const float count = part == QUERIES ? arguments.rows : arguments.positions, square = all.squares / count;
        // A small mean is not worth taking out, and then a value of zero, as sinks of attention have, stays exact.
        const float found = all.sum / count, mean = part != QUERIES && 64.0f * found * found > square ? found : 0.0f;
        // A variance far below the square is lost in the rounding of the sums.
        const float deviation = sqrtf(fmaxf(fmaf(-mean, mean, square), fmaf(square, 0x1p-18f, 1e-30f)));
        // A channel that only a few rows use is not thereby a small one.
        spreads[part] = fmaxf(deviation, 0.125f * fmaxf(all.highest - mean, mean - all.lowest));
        // Bytes cannot hold what is not a number, so it reaches the output by way of the values' mean.
        poison += 0.0f * square;
        levels.means[part][channel] = mean + poison;
    }

    // Queries and keys get the same spread, which makes the product of their lengths, and so the error, least.
    const float wanted = 0.5f * (log2f(spreads[KEYS]) - log2f(spreads[QUERIES])), of_warp = sum_lanes(wanted);
    if (channel % WARP == 0) {
        balances_of_warps[channel / WARP] = of_warp;
    }
    __syncthreads();
    float usual = 0.0f;
    for (const float each : balances_of_warps) {
        usual += each / float(arguments.width);
    }
    // Without arbitrary signs, Hadamard's matrix would gather in one channel what all channels have in common.
    const u32 hash = (channel + 1) * 0x9e3779b1u;
    const float sign = (hash ^ hash >> 15) * 0x85ebca6bu >> 31 ? -1.0f : 1.0f;
    const float balance = sign * quick_exp2(clamped(wanted - usual, -MOST_BALANCE, MOST_BALANCE));
    levels.factors[QUERIES][channel] = balance;
    levels.factors[KEYS][channel] = 1.0f / balance;
    levels.factors[VALUES][channel] = 1.0f / spreads[VALUES];
}
