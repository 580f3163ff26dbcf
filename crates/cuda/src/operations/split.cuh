// Two values, each as the sum of two in BF16, which keeps 16 bits of it.
DEVICE void split_pair(float low, float high, u32 &rounded, u32 &rest) {
    rounded = pack_bf16(low, high);
    rest = pack_bf16(low - from_bf16(rounded), high - __uint_as_float(rounded & 0xffff0000u));
}
