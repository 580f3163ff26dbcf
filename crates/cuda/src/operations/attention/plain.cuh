// What the two kernels of plain attention share.

// `Attention::BLOCK`
constexpr u32 BLOCK = 256;

// The factors with which the sums so far and those of another block are merged.
struct Merge {
    float earlier, later;

    DEVICE float operator()(float so_far, float block) const {
        return fmaf(later, block, earlier * so_far);
    }
};

// The largest score of some positions, and the sum of their shares.
struct Softmax {
    float largest, total;

    DEVICE Merge absorb(Softmax block) {
        const float merged = fmaxf(largest, block.largest);
        const Merge merge = {exact_exp(largest - merged), exact_exp(block.largest - merged)};
        *this = {merged, merge(total, block.total)};
        return merge;
    }
};

DEVICE u32 positions_seen(const Arguments &arguments, u32 row) {
    return arguments.causal ? arguments.positions - arguments.rows + row + 1 : arguments.positions;
}

// What a query got from one block of this pass: its `Softmax`, then its sums.
DEVICE float *partial(const Arguments &arguments, u64 query, u32 block) {
    const u64 place = query * arguments.blocks + block - arguments.first_block;
    return arguments.partials + place * (2 + arguments.value_width);
}

