// The product in the reference's order, for any shape and alignment. Eight threads hold the 32 lanes of one sum.
fn linear(workgroup: u32, thread: u32) {
    var vector = workgroup % arguments.listed;
    if arguments.is_sorted != 0u { vector = sorted(vector); }
    if vector == ABSENT { return; }
    let place = place_for(vector);
    if place.codes == ABSENT { return; }
    let row = (workgroup / arguments.listed * THREADS + thread) / LANE_THREADS;
    let start = start_of_input(vector);
    let columns = arguments.columns;

    var sums = vec4f();
    for (var column = thread % LANE_THREADS * 4u; column < columns; column += 4u * LANE_THREADS) {
        let at = start + min(column + vec4(0u, 1u, 2u, 3u), vec4(columns - 1u));
        let inputs = first_of(vec4(input(at.x), input(at.y), input(at.z), input(at.w)), columns - column);
        sums = fma(weight_quad(place, min(row, arguments.rows - 1u), column), inputs, sums);
    }
    partial_sums[thread] = sums;
    workgroupBarrier();
    if thread % LANE_THREADS == 0u { emit(vector, row, sum_lanes(thread)); }
}
