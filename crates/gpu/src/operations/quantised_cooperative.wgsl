// The product in int8 with cooperative matrices, which WGSL has only for floating point.
//
// Codes are widened to FP16 on their way into workgroup memory. That is exact, and so are the sums of RUN products,
// which stay below 2^24. After each run they pass to the threads, a strip at a time, and go on as integers.

// The subgroups lie in a grid of DOWN by ACROSS, and each keeps DOWN_TILES by ACROSS_TILES tiles of sums.
const DOWN = THREADS / SUBGROUP / ACROSS;
const DOWN_TILES = VECTORS / DOWN / TILE;
const ACROSS_TILES = ROWS / ACROSS / TILE;
const DEPTH_TILES = DEPTH / TILE;
// `halves` is [vectors, then rows][STRIDE]. The padding spreads a tile's lines over the banks.
const STRIDE = DEPTH + 8u;
const HALVES = (VECTORS + ROWS) * STRIDE;

alias SumTiles = array<array<Sums, ACROSS_TILES>, DOWN_TILES>;

// Neighbours take vectors that are CHUNKS apart, and so in other banks.
fn vector_in_line(line: u32) -> u32 {
    const NEIGHBOURS = 8u / CHUNKS;
    return line / 8u * 8u + line % NEIGHBOURS * CHUNKS + line % 8u / NEIGHBOURS;
}

fn row_in_line(line: u32) -> u32 {
    return vector_in_line(line);
}

// A code with its sign flipped, in the mantissa of 1,024, is 1,152 too large.
fn widened(word: u32) -> vec4<f16> {
    let biased = (vec2(word, word >> 8u) & vec2(0x00ff00ffu)) ^ opaque(vec4(0x64806480u)).xy;
    return bitcast<vec4<f16>>(biased) - 1152.0h;
}

// The columns are shuffled, in the same way for vectors and rows.
fn stage_chunk(start: u32, chunk: vec4u) {
    set_halves(start, widened(chunk.x));
    set_halves(start + 4u, widened(chunk.y));
    set_halves(start + DEPTH / 2u, widened(chunk.z));
    set_halves(start + DEPTH / 2u + 4u, widened(chunk.w));
}

fn stage(loaded: Loaded, column: u32, thread: u32) {
    let start = vector_in_line(thread / CHUNKS) * STRIDE + thread % CHUNKS * 8u;
    @unroll for (var index = 0u; index < VECTOR_LOADS; index++) {
        if VECTORS % LINES == 0u || index * LINES + thread / CHUNKS < VECTORS {
            stage_chunk(start + index * LINES * STRIDE, within_columns(loaded.vectors[index], column, thread));
        }
    }
    @unroll for (var index = 0u; index < ROW_LOADS; index++) {
        stage_chunk(start + (VECTORS + index * LINES) * STRIDE, loaded.rows[index]);
    }
}

// The first vector and row of a subgroup's sums.
fn corner_of_subgroup(thread: u32) -> vec2u {
    let subgroup = thread / SUBGROUP;
    return vec2(subgroup / ACROSS * DOWN_TILES, subgroup % ACROSS * ACROSS_TILES) * TILE;
}

fn multiply_tiles(tiles: ptr<function, SumTiles>, own: vec2u) {
    @unroll for (var depth = 0u; depth < DEPTH_TILES; depth++) {
        var rights: array<Right, ACROSS_TILES>;
        @unroll for (var across = 0u; across < ACROSS_TILES; across++) {
            rights[across] = load_right((VECTORS + own.y + across * TILE) * STRIDE + depth * TILE, STRIDE);
        }
        @unroll for (var down = 0u; down < DOWN_TILES; down++) {
            let left = load_left((own.x + down * TILE) * STRIDE + depth * TILE, STRIDE);
            @unroll for (var across = 0u; across < ACROSS_TILES; across++) {
                tiles[down][across] = coopMultiplyAdd(left, rights[across], tiles[down][across]);
            }
        }
    }
}

// Every thread must call it.
fn hand_over(tiles: ptr<function, SumTiles>, sums: ptr<function, IntegerSums>, own: vec2u, thread: u32) {
    @unroll for (var strip = 0u; strip < STRIPS; strip++) {
        workgroupBarrier();
        @unroll for (var down = 0u; down < DOWN_TILES; down++) {
            let vector = own.x + down * TILE;
            if vector / STRIP == strip {
                @unroll for (var across = 0u; across < ACROSS_TILES; across++) {
                    let start = vector % STRIP * STRIP_STRIDE + own.y + across * TILE;
                    store_sums(start, STRIP_STRIDE, tiles[down][across]);
                }
            }
        }
        workgroupBarrier();
        @unroll for (var quad = 0u; quad < 4u; quad++) {
            sums[strip][quad] += vec4i(floats_quad(start_of_line(thread) + own_row(quad, thread)));
        }
    }
}

fn quantised_cooperative(workgroup: u32, thread: u32) {
    let corner = corner_of(workgroup);
    let own = corner_of_subgroup(thread);
    let sources = find_sources(corner, thread);
    let run = select(RUN, arguments.span, SPANNED);
    var totals: Totals;
    var sums: IntegerSums;
    var loaded = load(sources, 0u, thread);
    for (var first = 0u; first < arguments.columns; first += run) {
        var tiles: SumTiles;
        let end = min(first + run, arguments.columns);
        for (var column = first; column < end; column += DEPTH) {
            workgroupBarrier();
            stage(loaded, column, thread);
            workgroupBarrier();
            loaded = load(sources, column + DEPTH, thread);
            multiply_tiles(&tiles, own);
        }
        hand_over(&tiles, &sums, own, thread);
        if SPANNED { close_span(&totals, &sums, first / run, corner, thread); }
    }
    if !SPANNED { close_span(&totals, &sums, 0u, corner, thread); }
    finish(&totals, corner, thread);
}
