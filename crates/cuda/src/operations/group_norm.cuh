// What the passes of group normalisation share.

enum class Pass { Mean, Variance, Both };
constexpr Pass THIS_PASS = Pass(PASS);

// Of one channel in one block of pixels; they are ordered [frame][block][channel].
struct alignas(8) Sums {
    float values;
    // Of the distances from the group's mean or, if one pass finds both, from the mean of these values.
    float squares;
};

DEVICE u32 pixels_of_block(const Arguments &arguments, u32 block) {
    return min(u32(BLOCK), arguments.pixels - block * BLOCK);
}

