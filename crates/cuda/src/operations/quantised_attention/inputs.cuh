// How the passes before attention read the queries, the keys or the values, as `blockIdx.z` says, of head `blockIdx.y`.
// Sixteen neighbouring threads share a row, and each has eight channels.

constexpr u32 PIECE = 8, SHARERS = CHANNELS / PIECE;

// This thread's channels of a row, with zeros beyond the head's width.
DEVICE void load_piece(const Arguments &arguments, float (&piece)[PIECE], u32 row) {
    const auto &input = arguments.inputs[blockIdx.z];
    const u32 first = threadIdx.x % SHARERS * PIECE;
    const u64 start = u64(row) * input.stride + blockIdx.y * input.head_stride + first;
#pragma unroll
    for (u32 at = 0; at < PIECE; at++) {
        const bool is_read = !ROUNDED && first + at < arguments.width;
        piece[at] = is_read ? static_cast<const float *>(input.values)[start + at] : 0.0f;
    }
    if (ROUNDED && first < arguments.width) {
        load_bf16(piece, static_cast<const u16 *>(input.values) + start);
    }
}
