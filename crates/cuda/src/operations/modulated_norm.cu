KERNEL(modulated_norm) {
    const u64 row = row_of_team();
    if (row >= arguments.rows) {
        return;
    }
    const u32 width = arguments.width;
    const Row input(arguments.input + row * width, width);
    const u64 entry = arguments.choices ? u64(arguments.choices[row]) * width : 0;
    const auto add = [](float sum, float value) { return sum + value; };
    const float mean = arguments.bias ? sum_of_row(input, width, add) / float(width) : 0.0f;
    const float inverse = inverse_rms_of_row(input, width, arguments.epsilon, mean);

    for_packs(width, [&](u32 step, u32 column) {
        const Pack values = input(step, column), gains = Pack::at(arguments.weight + column);
        Pack result = Pack::of([&](int index) { return (values[index] - mean) * inverse * gains[index]; });
        if (arguments.bias) {
            const Pack bias = Pack::at(arguments.bias + column);
            result = Pack::of([&](int index) { return result[index] + bias[index]; });
        }
        if (arguments.choices) {
            const Pack shifts = Pack::at(arguments.shifts + entry + column);
            const Pack scales = Pack::at(arguments.scales + entry + column);
            result = Pack::of([&](int index) { return fmaf(result[index], 1.0f + scales[index], shifts[index]); });
        }
        result.store(arguments.output + row * width + column);
    });
}
