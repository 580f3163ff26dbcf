// Turns the codes of eight consecutive columns into four pairs of BF16 values. Pair `i` holds columns `i` and `i + 4`,
// since two nibbles that lie 16 bits apart are decoded at once.

constexpr u32 BOTH_HALVES = 0x10001u;
constexpr u32 SIGN_PAIR = 0x8000u * BOTH_HALVES;

DEVICE u32 product_of_pairs(u32 left, u32 right) {
    return fma_bf16(left, right, SIGN_PAIR);
}

// Each code without its scale, which BF16 holds exactly. Int8 and FP8 have a second word, and BF16 four.
template <Format KIND> DEVICE void unpack_codes(u32 (&pairs)[4], uint4 words) {
    constexpr u32 MINUS_ONE = 0xbf80u * BOTH_HALVES, TWO_TO_7 = 0x4300u * BOTH_HALVES;
#pragma unroll
    for (u32 at = 0; at < 4; at++) {
        if constexpr (KIND == Format::Mxfp4) {
            // One product puts a nibble at bits 6 and 12. Its magnitude then reads as a number 2¹²⁶ times too small.
            const u32 shift = 4 * (at % 2), nibbles = words.x >> 8 * (at / 2) & 15 * BOTH_HALVES << shift;
            pairs[at] = product_of_pairs(nibbles * (0x1040u >> shift) & 0x81c0u * BOTH_HALVES, 0x7e80u * BOTH_HALVES);
        } else if constexpr (KIND == Format::Int4) {
            const u32 biased = (words.x >> 4 * at & 15 * BOTH_HALVES) | TWO_TO_7;
            pairs[at] = fma_bf16(0x4308u * BOTH_HALVES, MINUS_ONE, biased);
        } else if constexpr (KIND == Format::Int8) {
            // 128 plus the low seven bits, less 128 or, if the sign is set, 256.
            const u32 bytes = __byte_perm(words.x, words.y, 0x0400 + 0x0101 * at);
            const u32 sign = (bytes & 0x80 * BOTH_HALVES) | TWO_TO_7, rest = (bytes & 0x7f * BOTH_HALVES) | TWO_TO_7;
            pairs[at] = fma_bf16(sign, MINUS_ONE, rest);
        } else if constexpr (KIND == Format::Fp8Blocks) {
            // In their places its bits read as a number 2¹²⁰ times too small. NaN carries, to an infinite factor.
            const u32 bytes = __byte_perm(words.x, words.y, 0x4000 + 0x1010 * at);
            const u32 magnitudes = bytes >> 4 & 0x07f0u * BOTH_HALVES;
            const u32 carried = (magnitudes + 0x10u * BOTH_HALVES) >> 1 & 0x0400u * BOTH_HALVES;
            pairs[at] = product_of_pairs(magnitudes | (bytes & SIGN_PAIR), carried | 0x7b80u * BOTH_HALVES);
        } else {
            pairs[at] = __byte_perm(at < 2 ? words.x : words.y, at < 2 ? words.z : words.w, at % 2 ? 0x7632 : 0x5410);
        }
    }
}

// A stored scale as pairs of BF16. FP8's is a float, and so the sum of two.
template <Format KIND> struct Scale {
    static constexpr bool IS_WIDE = KIND == Format::Fp8Blocks;
    u32 high, low;

    DEVICE Scale(u32 stored) {
        if constexpr (IS_WIDE) {
            const float scale = __uint_as_float(stored);
            high = pack_bf16(scale, scale);
            const float rest = scale - __uint_as_float(high << 16);
            low = pack_bf16(rest, rest);
        } else {
            high = stored * (KIND == Format::Mxfp4 ? BOTH_HALVES << 7 : BOTH_HALVES);
        }
    }

    DEVICE u32 times(u32 codes) const {
        return fma_bf16(codes, high, IS_WIDE ? product_of_pairs(codes, low) : SIGN_PAIR);
    }

    // What `times` has lost when it rounded to `weights`.
    DEVICE u32 remainder(u32 codes, u32 weights) const {
        const u32 rest = fma_bf16(codes, high, weights ^ SIGN_PAIR);
        return IS_WIDE ? fma_bf16(codes, low, rest) : rest;
    }
};

// Where an input's column must lie for tensor cores to pair it with its weight. Lane `l` of four decodes columns `8 l`
// to `8 l + 7` of a group, and its pair `i` is taken for places `8 i + 2 l` and `8 i + 2 l + 1`.
DEVICE u32 place_of_column(u32 column) {
    return column / GROUP * GROUP + column % 4 * 8 + column % GROUP / 8 * 2 + column % 8 / 4;
}
