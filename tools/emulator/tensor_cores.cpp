// `mma` and `ldmatrix`, with the fragments that the PTX manual gives them.

#include <cstring>

#include "machine.h"

namespace {

void need_all(u32 present, const char *instruction) {
    if (present != ~0u) {
        machine::fail("only lanes %08x of a warp run `%s`", present, instruction);
    }
}

// sums [16, 8] += left [16, 8 · PER_WORD] · right [8 · PER_WORD, 8]
template <typename T, u32 PER_WORD, typename Unpack> void multiply(void *const *slots, u32 present, Unpack unpack) {
    need_all(present, "mma");
    constexpr u32 DEPTH = 8 * PER_WORD;
    T left[16][DEPTH], right[DEPTH][8], sums[16][8] = {};
    for (u32 lane = 0; lane < 32; lane++) {
        const auto &slot = *static_cast<machine::Product *>(slots[lane]);
        for (u32 half = 0; half < 2; half++) {
            for (u32 place = 0; place < PER_WORD; place++) {
                const u32 depth = (4 * half + lane % 4) * PER_WORD + place;
                left[lane / 4][depth] = unpack(slot.left[2 * half], place);
                left[lane / 4 + 8][depth] = unpack(slot.left[2 * half + 1], place);
                right[depth][lane / 4] = unpack(slot.right[half], place);
            }
        }
    }
    for (u32 depth = 0; depth < DEPTH; depth++) {
        for (u32 row = 0; row < 16; row++) {
            for (u32 column = 0; column < 8; column++) {
                sums[row][column] += left[row][depth] * right[depth][column];
            }
        }
    }
    for (u32 lane = 0; lane < 32; lane++) {
        T *own = static_cast<T *>(static_cast<machine::Product *>(slots[lane])->sums);
        for (u32 index = 0; index < 4; index++) {
            own[index] += sums[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2];
        }
    }
}

void load(void *const *slots, u32 present, bool is_transposed) {
    need_all(present, "ldmatrix");
    const auto slot = [&](u32 lane) { return static_cast<machine::Matrices *>(slots[lane]); };
    for (u32 matrix = 0; matrix < slot(0)->count; matrix++) {
        u16 values[8][8];
        for (u32 row = 0; row < 8; row++) {
            machine::check_shared(slot(8 * matrix + row)->row, sizeof values[row]);
            memcpy(values[row], slot(8 * matrix + row)->row, sizeof values[row]);
        }
        for (u32 lane = 0; lane < 32; lane++) {
            const auto at = [&](u32 column) -> u32 {
                return is_transposed ? values[column][lane / 4] : values[lane / 4][column];
            };
            slot(lane)->fragments[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
        }
    }
}

} // namespace

void machine::multiply_bf16(void *const *slots, u32 present) {
    multiply<float, 2>(slots, present, [](u32 word, u32 place) {
        return __builtin_bit_cast(float, word >> 16 * place << 16);
    });
}

void machine::multiply_int8(void *const *slots, u32 present) {
    multiply<int, 4>(slots, present, [](u32 word, u32 place) { return static_cast<signed char>(word >> 8 * place); });
}

void machine::multiply_fp8(void *const *slots, u32 present) {
    multiply<float, 4>(slots, present, [](u32 word, u32 place) {
        const u32 code = word >> 8 * place, size = code & 0x7f;
        const float value = size < 8 ? size / 512.0f : __builtin_bit_cast(float, (size + (120 << 3)) << 20);
        return size == 0x7f ? __builtin_nanf("") : code & 0x80 ? -value : value;
    });
}

void machine::multiply_unsigned(void *const *slots, u32 present) {
    multiply<u32, 4>(slots, present, [](u32 word, u32 place) { return word >> 8 * place & 0xff; });
}

void machine::load_matrices(void *const *slots, u32 present) { load(slots, present, false); }

void machine::load_transposed_matrices(void *const *slots, u32 present) { load(slots, present, true); }
