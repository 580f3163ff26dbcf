// A block makes one tile. A thread has its channels of four consecutive rows.

constexpr u32 ROWS = 4, WARPS = THREADS / WARP;
static_assert(THREADS == TILE / ROWS * SHARERS);

// Multiplies a row by Hadamard's matrix, which spreads a large channel over all. It makes scores `CHANNELS` times larger.
DEVICE void mix_channels(float (&piece)[PIECE]) {
#pragma unroll
    for (u32 bit = 1; bit < PIECE; bit *= 2) {
#pragma unroll
        for (u32 at = 0; at < PIECE; at++) {
            if (!(at & bit)) {
                const float low = piece[at], high = piece[at | bit];
                piece[at] = low + high;
                piece[at | bit] = low - high;
            }
        }
    }
#pragma unroll
    for (u32 bit = 1; bit < SHARERS; bit *= 2) {
        const float sign = threadIdx.x & bit ? -1.0f : 1.0f;
#pragma unroll
        for (float &value : piece) {
            value = fmaf(value, sign, __shfl_xor_sync(ALL_LANES, value, bit));
        }
    }
}

// What makes codes of values up to `largest`.
DEVICE float code_factor(float largest) {
    return __fdividef(127.0f, fmaxf(largest, 1e-30f));
}

// Four values as bytes, counted from `zero`.
DEVICE u32 encode(float first, float second, float third, float fourth, float factor, float zero) {
    const auto code = [&](float value) { return __float_as_uint(fmaf(value, factor, ROUNDER + zero)); };
    const u32 low = __byte_perm(code(first), code(second), 0x40), high = __byte_perm(code(third), code(fourth), 0x40);
    return __byte_perm(low, high, 0x5410);
}

DEVICE void store_line(u8 *tile, u32 line, const float (&piece)[PIECE], float factor) {
    const u32 sharer = threadIdx.x % SHARERS;
    *reinterpret_cast<Piece<u32, 2> *>(tile + place(line, sharer / 2) + sharer % 2 * PIECE) = {
        encode(piece[0], piece[1], piece[2], piece[3], factor, 0.0f),
        encode(piece[4], piece[5], piece[6], piece[7], factor, 0.0f)};
}

BOUNDED_KERNEL(attention_quantise, 2) {
    __shared__ float largest_of_warps[WARPS];
    // The values' tile, with a gap after each thread's lines that parts their banks.
    __shared__ uint4 staged[TILE_BYTES / 16 + SHARERS];
    const u32 part = blockIdx.z, rows = part == QUERIES ? arguments.rows : arguments.positions;
    const u32 tiles = (rows + TILE - 1) / TILE, own = threadIdx.x / SHARERS * ROWS, sharer = threadIdx.x % SHARERS;
    if (blockIdx.x >= tiles) {
        return;
    }
    const Levels &levels = static_cast<const Levels *>(arguments.levels)[blockIdx.y];
    float pieces[ROWS][PIECE], means[PIECE], factors[PIECE], largest[ROWS] = {};
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) {
        load_piece(arguments, pieces[row], min(blockIdx.x * TILE + own + row, rows - 1));
    }
    load_floats(means, levels.means[part] + sharer * PIECE);
    load_floats(factors, levels.factors[part] + sharer * PIECE);
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) {
#pragma unroll
        for (u32 at = 0; at < PIECE; at++) {
            pieces[row][at] = (pieces[row][at] - means[at]) * factors[at];
        }
        if (part != VALUES) {
            mix_channels(pieces[row]);
        }
#pragma unroll
        for (const float value : pieces[row]) {
            largest[row] = fmaxf(largest[row], fabsf(value));
        }
    }

    const u64 tile = blockIdx.y * tiles + blockIdx.x;
    if (part == QUERIES) {
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) {
#pragma unroll
            for (u32 bit = 1; bit < SHARERS; bit *= 2) {
                largest[row] = fmaxf(largest[row], __shfl_xor_sync(ALL_LANES, largest[row], bit));
            }
            store_line(arguments.queries + tile * TILE_BYTES, own + row, pieces[row], code_factor(largest[row]));
            if (sharer == 0) {
                arguments.query_scales[tile * TILE + own + row] = largest[row] * (arguments.factor / (127 * CHANNELS));
            }
        }
        return;
    }

    float most = largest_of_lanes(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])));
    if (threadIdx.x % WARP == 0) {
        largest_of_warps[threadIdx.x / WARP] = most;
    }
    __syncthreads();
    const u32 run = own / RUN, word = own % RUN / ROWS;
#pragma unroll
    for (u32 warp = 0; warp < WARPS; warp++) {
        most = part == VALUES || warp / (WARPS / 4) == run ? fmaxf(most, largest_of_warps[warp]) : most;
    }
    Record &record = static_cast<Record *>(arguments.records)[tile];
    if (threadIdx.x % (THREADS / 4) == 0) {
        (part == KEYS ? record.scales[run].keys : record.scales[run].values) = most * (1.0f / 127.0f);
    }
    // Of each 16 columns of scores, a lane has two pairs that lie eight apart; of 16 columns of shares, four in a row.
    const float factor = code_factor(most);
    if (part == KEYS) {
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) {
            store_line(record.keys, 16 * word + row / 2 * 8 + 2 * run + row % 2, pieces[row], factor);
        }
        return;
    }
#pragma unroll
    for (u32 at = 0; at < PIECE; at++) {
        reinterpret_cast<u32 *>(staged + place(sharer * PIECE + at, word) / 16 + sharer)[run] =
            encode(pieces[0][at], pieces[1][at], pieces[2][at], pieces[3][at], factor, VALUE_ZERO);
    }
    __syncthreads();
#pragma unroll
    for (u32 at = threadIdx.x; at < TILE_BYTES / 16; at += THREADS) {
        reinterpret_cast<uint4 *>(record.values)[at] = staged[at + at / (PIECE * LINE_BYTES / 16)];
    }
}
