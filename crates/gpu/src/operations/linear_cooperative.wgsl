// A workgroup multiplies SIZE vectors by SIZE rows, DEPTH columns at a time. Its subgroups lie in a square of
// SIDE by SIDE, and each keeps a square of TILES by TILES tiles of sums.

const SIZE = SIDE * TILES * TILE;
const SUM_TILES = TILES * TILES;
const DEPTH_TILES = DEPTH / TILE;
// `halves` is [vectors, then rows][STRIDE]. The padding spreads a tile's lines over the banks.
const STRIDE = DEPTH + 8u;
const HALVES = 2u * SIZE * STRIDE;
// `floats` holds a tile for each subgroup.
const FLOATS = SIDE * SIDE * TILE * TILE;

// A thread loads eight columns of every LINES-th vector and row.
const OCTETS = DEPTH / 8u;
const LINES = THREADS / OCTETS;
const LOADS = SIZE / LINES;

// Where a thread's loads start, and the factors that scale its weights. Lines past the end repeat the last one.
struct Sources { vectors: array<u32, LOADS>, rows: array<u32, LOADS>, inverses: array<f32, LOADS> }
struct Loaded { vectors: array<vec4u, LOADS>, rows: array<vec4u, LOADS> }

// Neighbours take lines that are four apart, and so in other banks.
fn line_of(thread: u32) -> u32 {
    let line = thread / OCTETS;
    return line / 8u * 8u + line % 2u * 4u + line % 8u / 2u;
}

fn find_sources(first: vec2u, thread: u32) -> Sources {
    var sources: Sources;
    @unroll for (var index = 0u; index < LOADS; index++) {
        let vector = min(first.x + index * LINES + line_of(thread), arguments.vectors - 1u);
        sources.vectors[index] = vector * arguments.octets;
    }
    @unroll for (var index = 0u; index < LOADS; index++) {
        let row = min(first.y + index * LINES + line_of(thread), arguments.rows - 1u);
        sources.rows[index] = code_offset(Place(arguments.codes_start, 0u), row, 0u);
        sources.inverses[index] = inverse_of(factors(arguments.first_row + row));
    }
    return sources;
}

// Weights past the last column repeat the last ones, and meet the vectors' zeros.
fn load(sources: Sources, octet: u32) -> Loaded {
    var loaded: Loaded;
    @unroll for (var index = 0u; index < LOADS; index++) {
        loaded.vectors[index] = packed[sources.vectors[index] + octet];
    }
    @unroll for (var index = 0u; index < LOADS; index++) {
        loaded.rows[index] = code_chunk(sources.rows[index] + 16u * min(octet, arguments.columns / 8u - 1u));
    }
    return loaded;
}

fn stage(loaded: Loaded, sources: Sources, start: u32) {
    @unroll for (var index = 0u; index < LOADS; index++) {
        let at = start + index * LINES * STRIDE;
        set_halves(at, bitcast<vec4<f16>>(loaded.vectors[index].xy));
        set_halves(at + 4u, bitcast<vec4<f16>>(loaded.vectors[index].zw));
    }
    @unroll for (var index = 0u; index < LOADS; index++) {
        let at = start + (SIZE + index * LINES) * STRIDE;
        let octet = from_bf16(loaded.rows[index]);
        set_halves(at, vec4<f16>(octet[0] * sources.inverses[index]));
        set_halves(at + 4u, vec4<f16>(octet[1] * sources.inverses[index]));
    }
}

fn multiply_add(left: Left, right: Right, sums: Sums) -> Sums {
    return coopMultiplyAdd(left, right, sums);
}

// Applies four finished sums, unless they are past the end.
fn emit(vector: u32, row: u32, sums: vec4f) {
    if vector >= arguments.vectors || row >= arguments.rows { return; }
    let channel = arguments.first_row + row;
    let index = vector * arguments.output_width + channel;
    var old = vec4f();
    if reads_old_value() { old = output_quad(index); }
    var fresh = sums * factors_quad(channel, 4u) * factors(arguments.first_vector_factor + vector);
    if arguments.biased != 0u { fresh += bias_quad(channel, 4u); }
    if arguments.update != STORE {
        fresh = vec4(
            updated(old.x, fresh.x), updated(old.y, fresh.y), updated(old.z, fresh.z), updated(old.w, fresh.w));
    }
    set_output_quad(index, fresh);
}

fn linear_cooperative(workgroup: u32, thread: u32) {
    // Workgroups that read the same weights are neighbours, so that all but one find them in the cache.
    let blocks = divide_up(arguments.vectors, SIZE);
    let first = vec2(workgroup % blocks * SIZE, workgroup / blocks * SIZE);
    let subgroup = thread / SUBGROUP;
    let own = vec2(subgroup / SIDE * TILES, subgroup % SIDE * TILES) * TILE;
    let sources = find_sources(first, thread);

    var sums: array<Sums, SUM_TILES>;
    var loaded = load(sources, thread % OCTETS);
    for (var octet = 0u; octet < arguments.octets; octet += OCTETS) {
        workgroupBarrier();
        stage(loaded, sources, line_of(thread) * STRIDE + thread % OCTETS * 8u);
        workgroupBarrier();
        // The last turn loads its own columns again, since under a condition the loads would be waited for at once.
        loaded = load(sources, min(octet + OCTETS, arguments.octets - OCTETS) + thread % OCTETS);
        @unroll for (var depth = 0u; depth < DEPTH_TILES; depth++) {
            var rights: array<Right, TILES>;
            @unroll for (var across = 0u; across < TILES; across++) {
                rights[across] = load_right((SIZE + own.y + across * TILE) * STRIDE + depth * TILE, STRIDE);
            }
            @unroll for (var down = 0u; down < TILES; down++) {
                let left = load_left((own.x + down * TILE) * STRIDE + depth * TILE, STRIDE);
                @unroll for (var across = 0u; across < TILES; across++) {
                    sums[down * TILES + across] = multiply_add(left, rights[across], sums[down * TILES + across]);
                }
            }
        }
    }

    // The inner loop picks a tile without indexing by a variable, which would move all sums out of the registers.
    let start = subgroup * TILE * TILE;
    for (var tile = 0u; tile < SUM_TILES; tile++) {
        workgroupBarrier();
        @unroll for (var index = 0u; index < SUM_TILES; index++) {
            if index == tile { store_sums(start, TILE, sums[index]); }
        }
        workgroupBarrier();
        let corner = first + own + vec2(tile / TILES, tile % TILES) * TILE;
        for (var at = thread % SUBGROUP * 4u; at < TILE * TILE; at += SUBGROUP * 4u) {
            emit(corner.x + at / TILE, corner.y + at % TILE, floats_quad(start + at));
        }
    }
}
