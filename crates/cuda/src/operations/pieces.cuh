// Runs of 2, 4 or 8 values that move between memory and registers in as few accesses as may be. They must be aligned
// to their size, or to 16 bytes.

template <typename T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Piece {
    T values[COUNT];
};

template <int COUNT> DEVICE void load_floats(float (&values)[COUNT], const float *source) {
    const Piece<float, COUNT> piece = *reinterpret_cast<const Piece<float, COUNT> *>(source);
#pragma unroll
    for (int at = 0; at < COUNT; at++) {
        values[at] = piece.values[at];
    }
}

template <int COUNT> DEVICE void store_floats(float *target, const float (&values)[COUNT]) {
    Piece<float, COUNT> piece;
#pragma unroll
    for (int at = 0; at < COUNT; at++) {
        piece.values[at] = values[at];
    }
    *reinterpret_cast<Piece<float, COUNT> *>(target) = piece;
}

template <int COUNT> DEVICE void load_bf16(float (&values)[COUNT], const u16 *source) {
    const Piece<u32, COUNT / 2> piece = *reinterpret_cast<const Piece<u32, COUNT / 2> *>(source);
#pragma unroll
    for (int at = 0; at < COUNT / 2; at++) {
        values[2 * at] = __uint_as_float(piece.values[at] << 16);
        values[2 * at + 1] = __uint_as_float(piece.values[at] & 0xffff0000u);
    }
}

template <int COUNT> DEVICE void store_bf16(u16 *target, const float (&values)[COUNT]) {
    Piece<u32, COUNT / 2> piece;
#pragma unroll
    for (int at = 0; at < COUNT / 2; at++) {
        piece.values[at] = pack_bf16(values[2 * at], values[2 * at + 1]);
    }
    *reinterpret_cast<Piece<u32, COUNT / 2> *>(target) = piece;
}

// `silu` within a few units of the last place.
DEVICE float quick_silu(float x) {
    return __fdividef(x, 1.0f + quick_exp2(-1.44269504f * x));
}

// Adds a piece of a bias, if there is one.
template <int COUNT> DEVICE void add_bias_piece(float (&values)[COUNT], const float *bias, u32 first) {
    if (bias) {
        float terms[COUNT];
        load_floats(terms, bias + first);
#pragma unroll
        for (int at = 0; at < COUNT; at++) {
            values[at] += terms[at];
        }
    }
}

// Writes the first `width` values of a row in BF16, of which each of four neighbouring lanes has two in every tile of
// eight: `value(tile, 0 or 1)`. The lanes first trade them, so that each writes whole tiles. All lanes must take part.
template <int TILES, typename Value> DEVICE void store_row_of_tiles(u16 *target, u32 width, Value value) {
    const u32 place = threadIdx.x % 4;
#pragma unroll
    for (int first = 0; first < TILES; first += 4) {
        u32 words[4];
#pragma unroll
        for (int at = 0; at < 4; at++) {
            words[at] = first + at < TILES ? pack_bf16(value(first + at, 0), value(first + at, 1)) : 0;
        }
#pragma unroll
        for (int step = 0; step < 4; step++) {
            const int bit = 1 + step / 2, low = step % 2 * (3 - bit), high = low + bit;
            const u32 received = __shfl_xor_sync(ALL_LANES, place & bit ? words[low] : words[high], bit);
            words[low] = place & bit ? received : words[low];
            words[high] = place & bit ? words[high] : received;
        }
        if ((TILES % 4 == 0 || first + place < TILES) && 8 * (first + place) < width) {
            *reinterpret_cast<uint4 *>(target + 8 * (first + place)) = uint4{words[0], words[1], words[2], words[3]};
        }
    }
}

