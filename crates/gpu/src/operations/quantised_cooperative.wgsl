// The product in int8 with cooperative matrices, which WGSL has only for floating point.
//
// Codes are widened to FP16 on their way into workgroup memory. That is exact, and so are the sums of RUN products,
// which stay below 2^24. After each run they pass to the threads, a strip at a time, and go on as integers.

// The subgroups lie in a grid of DOWN by ACROSS, and each keeps DOWN_TILES by ACROSS_TILES tiles of sums.
const DOWN = THREADS / SUBGROUP / ACROSS;
const DOWN_TILES = VECTORS / DOWN / TILE;
const ACROSS_TILES = ROWS / ACROSS / TILE;
// What is loaded at once passes through workgroup memory in two turns, each with half of every chunk. That shuffles
// the columns, in the same way for vectors and rows.
const TURN = DEPTH / 2u;
const DEPTH_TILES = TURN / TILE;
// `halves` is [vectors, then rows][STRIDE]. The padding spreads a tile's lines over the banks.
const STRIDE = TURN + 8u;
const HALVES = (VECTORS + ROWS) * STRIDE;

alias SumTiles = array<array<Sums, ACROSS_TILES>, DOWN_TILES>;

// Neighbours take vectors that are four apart, and so in other banks.
fn vector_in_line(line: u32) -> u32 {
    return line / 8u * 8u + line % 2u * 4u + line % 8u / 2u;
}

fn row_in_line(line: u32) -> u32 {
    return vector_in_line(line);
}

// A code with its sign flipped, in the mantissa of 1,024, is 1,152 too large.
fn widened(word: u32) -> vec4<f16> {
    let biased = (vec2(word, word >> 8u) & vec2(0x00ff00ffu)) ^ opaque(vec4(0x64806480u)).xy;
    return bitcast<vec4<f16>>(biased) - 1152.0h;
}

fn stage_chunk(start: u32, chunk: vec4u, turn: u32) {
    set_halves(start, widened(chunk[2u * turn]));
    set_halves(start + 4u, widened(chunk[2u * turn + 1u]));
}

fn stage(loaded: Loaded, column: u32, turn: u32, thread: u32) {
    let start = vector_in_line(thread / CHUNKS) * STRIDE + thread % CHUNKS * 8u;
    @unroll for (var index = 0u; index < VECTOR_LOADS; index++) {
        stage_chunk(start + index * LINES * STRIDE, within_columns(loaded.vectors[index], column, thread), turn);
    }
    @unroll for (var index = 0u; index < ROW_LOADS; index++) {
        stage_chunk(start + (VECTORS + index * LINES) * STRIDE, loaded.rows[index], turn);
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

// Moves a strip's sums to `floats`. Every thread must call it.
fn hand_over(tiles: ptr<function, SumTiles>, strip: u32, own: vec2u) {
    workgroupBarrier();
    @unroll for (var down = 0u; down < DOWN_TILES; down++) {
        let vector = own.x + down * TILE;
        if vector / STRIP == strip {
            @unroll for (var across = 0u; across < ACROSS_TILES; across++) {
                store_sums(vector % STRIP * STRIP_STRIDE + own.y + across * TILE, STRIP_STRIDE, tiles[down][across]);
            }
        }
    }
    workgroupBarrier();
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
        for (var column = first; column < min(first + run, arguments.columns); column += DEPTH) {
            @unroll for (var turn = 0u; turn < 2u; turn++) {
                workgroupBarrier();
                stage(loaded, column, turn, thread);
                workgroupBarrier();
                if turn == 1u { loaded = load(sources, column + DEPTH, thread); }
                multiply_tiles(&tiles, own);
            }
        }
        @unroll for (var strip = 0u; strip < STRIPS; strip++) {
            let scale = scale_of_span(own_vector(corner, strip, thread), select(0u, first / run, SPANNED));
            hand_over(&tiles, strip, own);
            @unroll for (var quad = 0u; quad < 4u; quad++) {
                let fresh = floats_quad(start_of_line(thread) + own_row(quad, thread));
                if SPANNED {
                    totals[strip][quad] += settled(fresh * scale);
                } else {
                    sums[strip][quad] += vec4i(fresh);
                }
            }
        }
    }
    if !SPANNED { close_span(&totals, &sums, 0u, corner, thread); }
    finish(&totals, corner, thread);
}
