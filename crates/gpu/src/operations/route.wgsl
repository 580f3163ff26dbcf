// A workgroup for each row. Instead of searching once for each choice, it finds a bar that enough experts clear, and
// then has each of those few count how many others beat it.

const TURNS = (EXPERTS + THREADS - 1u) / THREADS;

var<workgroup> probabilities: array<f32, EXPERTS>;
var<workgroup> ranks: array<u32, EXPERTS>;
var<workgroup> finalists: array<u32, EXPERTS>;
var<workgroup> finalist_count: atomic<u32>;
// Each thread's best rank, and later the winners in order.
var<workgroup> leaders: array<u32, THREADS>;
var<workgroup> bar: atomic<u32>;
var<workgroup> largest_logit: atomic<u32>;

// A positive integer in the order of the numbers, with NaN lowest.
fn rank_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    if (bits & 0x7fffffffu) > 0x7f800000u { return 1u; }
    return select(~bits, bits | 0x80000000u, bits < 0x80000000u);
}

fn value_of(rank: u32) -> f32 {
    return bitcast<f32>(select(~rank, rank & 0x7fffffffu, rank >= 0x80000000u));
}

// Leaves each thread's own logits in `probabilities`, as their softmax.
fn softmax(thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicMax(&largest_logit, rank_of(probabilities[expert]));
    }
    workgroupBarrier();
    let largest = value_of(atomicLoad(&largest_logit));
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        probabilities[expert] = exponential(probabilities[expert] - largest);
    }
    workgroupBarrier();
    var sums = vec4f();
    if thread < LANE_THREADS {
        for (var expert = 4u * thread; expert < EXPERTS; expert += 4u * LANE_THREADS) {
            let at = min(expert + vec4(0u, 1u, 2u, 3u), vec4(EXPERTS - 1u));
            let quad = vec4(probabilities[at.x], probabilities[at.y], probabilities[at.z], probabilities[at.w]);
            sums += first_of(quad, EXPERTS - expert);
        }
    }
    let total = sum_team(sums, thread, LANE_THREADS);
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        probabilities[expert] = divide(probabilities[expert], total);
    }
}

// Ranks the experts outside the best groups below all else. A thread takes a group.
fn exclude_groups(group: u32) {
    const SIZE = EXPERTS / GROUPS;
    if group < GROUPS {
        var best = 0u;
        var second = 0u;
        for (var expert = group * SIZE; expert < (group + 1u) * SIZE; expert++) {
            second = max(second, min(best, ranks[expert]));
            best = max(best, ranks[expert]);
        }
        leaders[group] = select(rank_of(value_of(best) + value_of(second)), 1u, second == 1u);
    }
    workgroupBarrier();
    if group < GROUPS {
        var beaten_by = 0u;
        for (var rival = 0u; rival < GROUPS; rival++) {
            beaten_by += u32(leaders[rival] > leaders[group] || (leaders[rival] == leaders[group] && rival < group));
        }
        if beaten_by >= arguments.kept_groups {
            for (var expert = group * SIZE; expert < (group + 1u) * SIZE; expert++) { ranks[expert] = 0u; }
        }
    }
    workgroupBarrier();
}

fn route(row: u32, thread: u32) {
    if thread == 0u {
        atomicStore(&finalist_count, 0u);
        atomicStore(&bar, 0xffffffffu);
        atomicStore(&largest_logit, 0u);
    }
    var biases: array<f32, TURNS>;
    for (var turn = 0u; turn < TURNS; turn++) {
        let expert = turn * THREADS + thread;
        let logit = logits(row * EXPERTS + min(expert, EXPERTS - 1u));
        if BIASED { biases[turn] = bias(min(expert, EXPERTS - 1u)); }
        if expert < EXPERTS { probabilities[expert] = select(sigmoid(logit), logit, SOFTMAX); }
    }
    workgroupBarrier();
    if SOFTMAX { softmax(thread); }

    var best = 0u;
    for (var turn = 0u; turn < TURNS; turn++) {
        let expert = turn * THREADS + thread;
        if expert < EXPERTS {
            ranks[expert] = rank_of(probabilities[expert] + biases[turn]);
            best = max(best, ranks[expert]);
        }
    }
    if GROUPS > 1u {
        workgroupBarrier();
        exclude_groups(thread);
        best = 0u;
        for (var expert = thread; expert < EXPERTS; expert += THREADS) { best = max(best, ranks[expert]); }
    }
    leaders[thread] = best;
    workgroupBarrier();

    // The best experts of the `chosen` best threads all clear the bar, so no winner lies below it.
    var better_threads = 0u;
    for (var other = 0u; other < min(EXPERTS, THREADS); other++) { better_threads += u32(leaders[other] > best); }
    if better_threads < arguments.chosen { atomicMin(&bar, best); }
    workgroupBarrier();

    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        if ranks[expert] >= atomicLoad(&bar) { finalists[atomicAdd(&finalist_count, 1u)] = expert; }
    }
    workgroupBarrier();

    let count = atomicLoad(&finalist_count);
    for (var index = thread; index < count; index += THREADS) {
        let expert = finalists[index];
        let rank = ranks[expert];
        var beaten_by = 0u;
        for (var other = 0u; other < count; other++) {
            let rival = finalists[other];
            beaten_by += u32(ranks[rival] > rank || (ranks[rival] == rank && rival < expert));
        }
        if beaten_by < arguments.chosen { leaders[beaten_by] = expert; }
    }
    workgroupBarrier();

    if thread < arguments.chosen {
        var total = 0.0;
        for (var choice = 0u; choice < arguments.chosen; choice++) { total += probabilities[leaders[choice]]; }
        let divisor = select(1.0, total + 1e-20, arguments.renormalise != 0u);
        set_choices(row * arguments.chosen + thread, leaders[thread]);
        set_weights(row * arguments.chosen + thread, divide(probabilities[leaders[thread]], divisor) * arguments.scale);
    }
}
