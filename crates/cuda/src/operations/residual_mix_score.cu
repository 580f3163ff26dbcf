// A team takes a candidate of a row.
KERNEL(score_candidates) {
    const u32 place = row_of_team(), count = arguments.blocks + 1, width = arguments.width;
    if (place / count >= arguments.rows) {
        return;
    }
    const Row rows[] = {{candidate(arguments, place / count, place % count), width},
                        {arguments.norm, width},
                        {arguments.projection, width}};
    float sums[2] = {};
    for_terms(rows, width, [&](Values<3> values) {
        sums[0] = fmaf(values[0], values[1] * values[2], sums[0]);
        sums[1] = fmaf(values[0], values[0], sums[1]);
    });
    sum_over_team(sums);
    if (threadIdx.x % TEAM == 0) {
        arguments.scores[place] = sums[0] * inverse_rms(sums[1], width, arguments.epsilon);
    }
}
