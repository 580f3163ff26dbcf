// Decodes a part of a matrix to BF16. A block takes `THREADS / 4` rows and `GROUPS` groups, and a thread eight columns
// of each of those groups.
KERNEL(decode_weights) {
    constexpr Format FORMAT = decltype(Arguments::weights)::FORMAT;
    const Matrix<FORMAT> matrix = arguments.weights[0];
    const u32 *words = reinterpret_cast<const u32 *>(matrix.codes);
    const u32 across = (arguments.groups + GROUPS - 1) / GROUPS, first = blockIdx.x % across * GROUPS;
    const u32 local_row = (blockIdx.x / across * THREADS + threadIdx.x) / 4, part = threadIdx.x % 4;
    if (local_row >= arguments.rows) {
        return;
    }
    const u32 row = arguments.first_row + local_row;
    uint4 codes[GROUPS];
    u32 scales[GROUPS];
#pragma unroll
    for (u32 at = 0; at < GROUPS; at++) {
        const u32 group = arguments.first_group + min(first + at, arguments.groups - 1);
        const u64 block = u64(FORMAT == Format::Mxfp4 ? row : row / PANEL) * (matrix.columns / GROUP) + group;
        if constexpr (FORMAT == Format::Mxfp4) {
            codes[at] = {words[4 * block + part], 0, 0, 0};
            scales[at] = matrix.scales[block];
        } else if constexpr (FORMAT == Format::Fp8Blocks) {
            const uint2 pair = reinterpret_cast<const uint2 *>(words)[u64(row) * (matrix.columns / 8) + 4 * group + part];
            codes[at] = {pair.x, pair.y, 0, 0};
            scales[at] = reinterpret_cast<const u32 *>(matrix.block_scales(row))[group * GROUP / matrix.block_columns];
        } else {
            constexpr u32 WORDS = FORMAT == Format::Int8 ? 2 : 1;
            const u32 *word = words + (4 * block + part) * WORDS * PANEL + row % PANEL;
            codes[at] = {word[0], word[(WORDS - 1) * PANEL], 0, 0};
            scales[at] = reinterpret_cast<const u16 *>(matrix.scales)[block * PANEL + row % PANEL];
        }
    }
    uint4 *output =
        reinterpret_cast<uint4 *>(arguments.output) + (u64(local_row) * arguments.groups + first) * 4 + part;
#pragma unroll
    for (u32 at = 0; at < GROUPS; at++) {
        u32 pairs[4];
        unpack_codes<FORMAT>(pairs, codes[at]);
#pragma unroll
        for (u32 &pair : pairs) {
            pair = Scale<FORMAT>(scales[at]).times(pair);
        }
        if (first + at < arguments.groups) {
            output[4 * at] = {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410),
                              __byte_perm(pairs[0], pairs[1], 0x7632), __byte_perm(pairs[2], pairs[3], 0x7632)};
        }
    }
}
