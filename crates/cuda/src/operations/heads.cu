// A team takes a head.
KERNEL(gather_heads) {
    if (row_of_team() >= arguments.count) {
        return;
    }
    const u32 place = row_of_team(), width = arguments.width, pairs = arguments.pairs;
    const u64 row = place / arguments.heads;
    const u32 start = arguments.first + place % arguments.heads * arguments.stride;
    const Row input(arguments.input + row * arguments.input_width + start, width);
    const float inverse = arguments.normalises ? inverse_rms_of_row(input, width, arguments.epsilon) : 1.0f;
    const auto normalised = [&](Pack values, u32 column) {
        const Pack gains = arguments.weight ? Pack::at(arguments.weight + column) : Pack::of([](int) { return 1.0f; });
        return Pack::of([&](int index) { return values[index] * inverse * gains[index]; });
    };

    for_packs(width, [&](u32 step, u32 column) {
        Pack result = normalised(input(step, column), column);
        if (column < 2 * pairs) {
            const bool is_real = column < pairs;
            const u32 partner = is_real ? column + pairs : column - pairs;
            const float *angles = arguments.angles + row * 2 * pairs + min(column, partner);
            const Pack others = normalised(Pack::at(input.source + partner), partner);
            const Pack cosines = Pack::at(angles), sines = Pack::at(angles + pairs);
            result = Pack::of([&](int index) {
                const float straight = result[index] * cosines[index], across = others[index] * sines[index];
                return is_real ? straight - across : straight + across;
            });
        }
        result.store(arguments.output + u64(place) * width + column);
    });
}
