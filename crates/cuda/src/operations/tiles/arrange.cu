// Rounds a group's columns to BF16 and puts them in their places. A thread fills eight places.
KERNEL(arrange_inputs) {
    const u64 piece = u64(blockIdx.x) * THREADS + threadIdx.x;
    if (piece < arguments.pieces) {
        const float *source = arguments.input + piece / 4 * GROUP + piece % 4;
        reinterpret_cast<uint4 *>(arguments.output)[piece] = {
            pack_bf16(source[0], source[4]), pack_bf16(source[8], source[12]), pack_bf16(source[16], source[20]),
            pack_bf16(source[24], source[28])};
    }
}
