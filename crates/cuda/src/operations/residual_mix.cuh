// A row's saved sums, and then its running sum.
DEVICE const float *candidate(const Arguments &arguments, u64 row, u64 index) {
    return index < arguments.blocks ? arguments.saved + (index * arguments.rows + row) * arguments.width
                                    : arguments.running + row * arguments.width;
}

