KERNEL(norm_rows) {
    const u64 row = row_of_team();
    if (row >= arguments.rows) {
        return;
    }
    const u32 width = arguments.normalised;
    const Row input(arguments.input + row * arguments.width, width), weight(arguments.weight, width);
    float *output = arguments.output + row * arguments.width;
    for (u32 column = width + threadIdx.x % TEAM * PACK; column < arguments.width; column += TEAM * PACK) {
        Pack::at(input.source + column).store(output + column);
    }
    const float inverse = inverse_rms_of_row(input, width, arguments.epsilon);
    for_packs(width, [&](u32 step, u32 column) {
        const Pack values = input(step, column), gains = weight(step, column);
        Pack::of([&](int index) { return values[index] * inverse * gains[index]; }).store(output + column);
    });
}
