// Multiplies a tile of up to `TOKENS` inputs by weights that are decoded in registers. The weights are the tensor
// cores' left operand: each warp takes eight rows from each of two runs, which may be of different matrices. Where
// tiles are too few to keep the card busy, several `TEAMS` of warps share each step's groups of columns.
//
// A stage of shared memory holds `STEP` columns: the inputs `[2 halves, TOKENS, 64]`, swizzled as Hopper reads them,
// then a panel of codes and scales for each warp. All of it is copied in pieces of 16 bytes.

constexpr Format FORMAT = decltype(Arguments::weights)::FORMAT;
constexpr bool IS_INTERLEAVED = FORMAT == Format::Int8 || FORMAT == Format::Int4;
constexpr bool IS_FP8 = FORMAT == Format::Fp8Blocks;
constexpr u32 STEP = 128, TEAM_THREADS = THREADS / TEAMS, WARPS = TEAM_THREADS / WARP, RUN = 8 * WARPS;
constexpr u32 TEAM_GROUPS = STEP / GROUP / TEAMS;
constexpr u32 ROW_PIECES = FORMAT == Format::Bf16 ? 16 : FORMAT == Format::Int8 || IS_FP8 ? 8 : 4;
constexpr u32 CODE_PIECES = PANEL * ROW_PIECES, PANEL_PIECES = CODE_PIECES + PANEL;
constexpr u32 INPUT_PIECES = TOKENS * STEP / 8, STAGE_PIECES = INPUT_PIECES + WARPS * PANEL_PIECES;
// The steps whose copies are under way.
constexpr u32 AHEAD = STAGES - 1 - LINGERING;

// `RUN` rows from `first` on. Those past the end give sums of no meaning.
struct Run {
    Matrix<FORMAT> matrix;
    u32 first;

    // Where a row's scales start, in words, if a word has those of a step: in MXFP4 and FP8.
    DEVICE u64 scale_word(u32 row) const {
        return u64(IS_FP8 ? row / matrix.block_rows : row) * (matrix.columns / STEP);
    }
};

// Where a piece of a panel's codes lies, so that the lanes of a warp read from different banks.
DEVICE u32 swizzled(u32 piece) {
    return piece ^ (IS_INTERLEAVED || IS_FP8 ? (piece / 8 % 4) << 1
                    : FORMAT == Format::Bf16 ? (piece / 16 % 2) << 2
                                             : piece / 8 % 4);
}

// One thread's share of the copies. It has no branches, with which a warpgroup's products could not overlap.
struct TileCopies {
    static constexpr u32 INPUTS = (INPUT_PIECES + THREADS - 1) / THREADS,
                         CODES = (CODE_PIECES / WARP + TEAMS - 1) / TEAMS;
    const uint4 *inputs[INPUTS], *codes[CODES];
    const u8 *scales;
    u32 count;

    static DEVICE u32 code_piece(u32 at) {
        return (at * TEAMS + threadIdx.x / TEAM_THREADS) * WARP + threadIdx.x % WARP;
    }

    template <typename RowOf>
    DEVICE TileCopies(const Run &run, const u16 *rounded, u32 count, RowOf row_of) : count(count) {
        const u32 lane = threadIdx.x % WARP, rows = run.matrix.rows;
        const u64 steps = run.matrix.columns / STEP;
#pragma unroll
        for (u32 at = 0; at < INPUTS; at++) {
            const u32 token = min((at * THREADS + threadIdx.x) / 16, count - 1);
            inputs[at] = reinterpret_cast<const uint4 *>(rounded) + row_of(token) * steps * 16 + lane % 16;
        }
        const u32 first = min(run.first / PANEL + threadIdx.x / WARP % (WARPS / 2), (rows - 1) / PANEL) * PANEL;
        const u32 last = min(PANEL, rows - first) - 1;
#pragma unroll
        for (u32 at = 0; at < CODES; at++) {
            const u32 piece = code_piece(at), row = IS_INTERLEAVED ? first : first + min(piece / ROW_PIECES, last);
            codes[at] = reinterpret_cast<const uint4 *>(run.matrix.codes) + row * steps * ROW_PIECES +
                        (IS_INTERLEAVED ? piece : piece % ROW_PIECES);
        }
        scales = run.matrix.scales +
                 (IS_INTERLEAVED ? first * steps * 8 + lane % 8 * 16 : run.scale_word(first + min(lane, last)) * 4);
    }

    DEVICE void skip(u32 steps) {
        for (const uint4 *&input : inputs) {
            input += 16 * steps;
        }
        for (const uint4 *&code : codes) {
            code += (IS_INTERLEAVED ? CODE_PIECES : ROW_PIECES) * steps;
        }
        scales += (IS_INTERLEAVED ? 128 : 4) * steps;
    }

    // Starts those of the next step, if there is one.
    DEVICE void start(uint4 *stage, bool is_real) {
        const u32 lane = threadIdx.x % WARP, token = threadIdx.x / 16;
        uint4 *target = stage + (lane / 8 % 2 * TOKENS + token) * 8 + (lane ^ token) % 8;
#pragma unroll
        for (u32 at = 0; at < INPUTS; at++) {
            start_copy_if(is_real & (at * THREADS / 16 + token < count), target + at * THREADS / 2, inputs[at]);
            inputs[at] += 16;
        }
        uint4 *panel = stage + INPUT_PIECES + threadIdx.x / WARP % WARPS * PANEL_PIECES;
#pragma unroll
        for (u32 at = 0; at < CODES; at++) {
            start_copy_if(is_real & (code_piece(at) < CODE_PIECES), panel + swizzled(code_piece(at)), codes[at]);
            codes[at] += IS_INTERLEAVED ? CODE_PIECES : ROW_PIECES;
        }
        if constexpr (FORMAT != Format::Bf16) {
            // MXFP4 and FP8 take the whole piece in which a row's word of scales lies.
            const void *piece = reinterpret_cast<const void *>(reinterpret_cast<u64>(scales) & ~15ull);
            const bool has_scales = (threadIdx.x >= THREADS - TEAM_THREADS) & (lane < (IS_INTERLEAVED ? 8 : PANEL));
            start_copy_if(is_real & has_scales, panel + CODE_PIECES + lane, piece);
            scales += IS_INTERLEAVED ? 128 : 4;
        }
        commit_copies();
    }
};

// This lane's eight codes of one group of a row of a panel.
DEVICE uint4 staged_codes(const uint4 *panel, u32 row, u32 group) {
    const u32 *words = reinterpret_cast<const u32 *>(panel), part = threadIdx.x % 4;
    const auto interleaved = [&](u32 word) { return words[4 * swizzled(4 * word + row / 4) + row % 4]; };
    if constexpr (FORMAT == Format::Bf16) {
        return panel[swizzled(16 * row + 4 * group + part)];
    } else if constexpr (FORMAT == Format::Mxfp4) {
        return {words[4 * swizzled(4 * row + group) + part], 0, 0, 0};
    } else if constexpr (IS_FP8) {
        const uint2 codes = reinterpret_cast<const uint2 *>(panel + swizzled(8 * row + 2 * group + part / 2))[part % 2];
        return {codes.x, codes.y, 0, 0};
    } else if constexpr (FORMAT == Format::Int4) {
        return {interleaved(4 * group + part), 0, 0, 0};
    } else {
        return {interleaved(8 * group + 2 * part), interleaved(8 * group + 2 * part + 1), 0, 0};
    }
}

// That group's scale. `word` is where the scales of MXFP4 or FP8 are in the row's piece.
DEVICE u32 staged_scale(const uint4 *panel, u32 row, u32 group, u32 word) {
    if constexpr (IS_INTERLEAVED) {
        return reinterpret_cast<const u16 *>(panel + CODE_PIECES)[PANEL * group + row];
    } else if constexpr (IS_FP8) {
        return reinterpret_cast<const u32 *>(panel + CODE_PIECES + row)[word];
    } else {
        return reinterpret_cast<const u8 *>(panel + CODE_PIECES + row)[4 * word + group];
    }
}

// In a way that tells the compiler that a warp agrees on it.
DEVICE u32 team() {
    return TEAMS == 1 ? 0 : __shfl_sync(ALL_LANES, threadIdx.x / TEAM_THREADS, 0);
}

// Adds the other teams' sums to the first's.
DEVICE void gather_sums(float (&sums)[TOKENS / 8][4]) {
    static_assert((THREADS - TEAM_THREADS) * TOKENS / 8 <= STAGES * STAGE_PIECES);
    Values<4> *handed = shared<Values<4>>() + threadIdx.x % TEAM_THREADS;
    const u32 own = team();
    __syncthreads();
    if (own > 0) {
#pragma unroll
        for (u32 eight = 0; eight < TOKENS / 8; eight++) {
            handed[((own - 1) * TOKENS / 8 + eight) * TEAM_THREADS] = {sums[eight][0], sums[eight][1], sums[eight][2],
                                                                       sums[eight][3]};
        }
    }
    __syncthreads();
    if (own == 0) {
#pragma unroll
        for (u32 part = 0; part < (TEAMS - 1) * TOKENS / 8; part++) {
            const Values<4> terms = handed[part * TEAM_THREADS];
#pragma unroll
            for (u32 at = 0; at < 4; at++) {
                sums[part % (TOKENS / 8)][at] += terms[at];
            }
        }
    }
}

// In the first team, `sums[e][i]` becomes the product of token `8 e + 2 (lane % 4) + i % 2` and row `8 warp + lane / 4`
// of the low run, or of the high one from `i = 2` on. Token `t < count` is row `row_of(t)` of `rounded`, whose columns
// are in their places. The other tokens' sums have no meaning. They cover `most_steps` from `first_step` on.
//
// A code times its scale does not fit in BF16. With two `TERMS`, what its rounding loses is multiplied as well.
template <int TERMS, typename RowOf>
DEVICE void multiply_tile(float (&sums)[TOKENS / 8][4], const Run &low, const Run &high, const u16 *rounded, u32 count,
                          RowOf row_of, u32 first_step = 0, u32 most_steps = ~0u) {
    const u32 first_group = team() * TEAM_GROUPS, warp = threadIdx.x / WARP % WARPS;
    const u32 row = threadIdx.x / 4 % PANEL, row_steps = low.matrix.columns / STEP;
    const u32 steps = min(row_steps - first_step, most_steps);
    TileCopies copies(warp < WARPS / 2 ? Run(low) : Run(high), rounded, count, row_of);
    copies.skip(first_step);
    const u32 first_words[2] = {u32(IS_FP8 ? low.scale_word(low.first + warp / 2 * PANEL + row) : row * row_steps),
                                u32(IS_FP8 ? high.scale_word(high.first + warp / 2 * PANEL + row) : row * row_steps)};
    uint4 *stages = shared<uint4>();
    await_previous();
    const auto start = [&](u32 step) { copies.start(stages + step % STAGES * STAGE_PIECES, step < steps); };
#pragma unroll 1
    for (u32 step = 0; step < AHEAD; step++) {
        start(step);
    }
#pragma unroll
    for (u32 at = 0; at < TOKENS / 2; at++) {
        sums[at / 4][at % 4] = 0.0f;
    }

    // There is always a step. A path round the loop would also keep a warpgroup's products from overlapping.
    u32 step = 0;
#pragma unroll 1
    do {
        await_copies<AHEAD - 1>();
        release_copies();
        __syncthreads();
        const uint4 *stage = stages + step % STAGES * STAGE_PIECES;
        uint4 words[2];
        u32 scales[2];
        const auto fetch = [&](u32 run, u32 group) {
            const uint4 *panel = stage + INPUT_PIECES + (run * WARPS + warp) / 2 * PANEL_PIECES;
            words[run] = staged_codes(panel, row, first_group + group);
            scales[run] = staged_scale(panel, row, first_group + group, (first_words[run] + first_step + step) % 4);
        };
        fetch(0, 0);
        fetch(1, 0);
#pragma unroll
        for (u32 group = 0; group < TEAM_GROUPS; group++) {
            u32 left[TERMS][2][4];
#pragma unroll
            for (u32 run = 0; run < 2; run++) {
                const Scale<FORMAT> scale(scales[run]);
                u32 codes[4];
                unpack_codes<FORMAT>(codes, words[run]);
                if (group + 1 < TEAM_GROUPS) {
                    fetch(run, group + 1);
                }
#pragma unroll
                for (u32 at = 0; at < 4; at++) {
                    const u32 weights = FORMAT == Format::Bf16 ? codes[at] : scale.times(codes[at]);
                    left[0][at / 2][at % 2 * 2 + run] = weights;
                    if constexpr (TERMS == 2) {
                        left[1][at / 2][at % 2 * 2 + run] = scale.remainder(codes[at], weights);
                    }
                }
            }
            const u32 piece = 4 * (first_group + group);
            multiply_group(sums, left, stage + piece / 8 * TOKENS * 8, piece % 8, count);
            if (group == 0) {
                start(step + AHEAD);
            }
            await_earlier_groups();
        }
    } while (++step < steps);
    await_sums(sums);
    if constexpr (TEAMS > 1) {
        gather_sums(sums);
    }
}
