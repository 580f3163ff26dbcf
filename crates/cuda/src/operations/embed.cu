KERNEL(embed) {
    const auto table = arguments.table[0];
    const u32 id = arguments.ids[blockIdx.x], first = blockIdx.y * COLUMNS * THREADS + threadIdx.x;
    if (id >= table.rows) {
        return;
    }
    const auto values =
        Values<COLUMNS>::of([&](int index) { return table.at(id, min(first + index * THREADS, table.columns - 1)); });
#pragma unroll
    for (int index = 0; index < COLUMNS; index++) {
        if (const u32 column = first + index * THREADS; column < table.columns) {
            arguments.output[u64(blockIdx.x) * table.columns + column] = values[index] * arguments.scale;
        }
    }
}
