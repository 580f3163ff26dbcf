// A block finds a head's `Levels` from its moments, and a thread those of one channel.
//
// None of them changes the result. A vector that all keys share adds the same to all of a row's scores, the queries'
// factor undoes the keys', and the values' mean and factor are undone in the output.

KERNEL(attention_levels) {
    const u32 channel = threadIdx.x;
    float means[3], spreads[3], poison = 0.0f;
#pragma unroll
    for (u32 part = 0; part < 3; part++) {
        const float *moments = arguments.moments + (blockIdx.x * 3 + part) * SHARES * 2 * CHANNELS + channel;
        float sum = 0.0f, squares = 0.0f;
#pragma unroll 8
        for (u32 share = 0; share < SHARES; share++) {
            sum += moments[2 * share * CHANNELS];
            squares += moments[(2 * share + 1) * CHANNELS];
        }
        const float count = part == 0 ? arguments.rows : arguments.positions, square = squares / count;
        means[part] = part == 0 ? 0.0f : sum / count;
        // A variance far below the square is lost in the rounding of the sums.
        spreads[part] = sqrtf(fmaxf(fmaf(-means[part], means[part], square), fmaf(square, 0x1p-18f, 1e-30f)));
        poison += 0.0f * square;
    }
    // Queries and keys get the same spread, which makes the product of their lengths, and so the error, least.
    // Without arbitrary signs, Hadamard's matrix would gather in one channel what all channels have in common.
    const u32 hash = (channel + 1) * 0x9e3779b1u;
    const float sign = (hash ^ hash >> 15) * 0x85ebca6bu >> 31 ? -1.0f : 1.0f;
    const float balance = sign * sqrtf(spreads[1] / spreads[0]);
    Levels &levels = static_cast<Levels *>(arguments.levels)[blockIdx.x];
    levels.means[0][channel] = means[0];
    levels.means[1][channel] = means[1];
    // Bytes cannot hold what is not a number, so it reaches the output this way.
    levels.means[2][channel] = means[2] + poison;
    levels.factors[0][channel] = balance;
    levels.factors[1][channel] = 1.0f / balance;
    levels.factors[2][channel] = 1.0f / spreads[2];
}
