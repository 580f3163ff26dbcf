// Reads the formats of weights, as `dipper_ops::Format` describes them. Rows count from the start of the piece.

const F32 = 0u;
const BF16 = 1u;
const MXFP4 = 2u;
const INT8 = 3u;
const INT4 = 4u;
const FP8 = 5u;

const GROUP = 32u;
const PANEL = 16u;
const ABSENT = 0xffffffffu;

// The byte offsets of a matrix.
struct Place { codes: u32, scales: u32 }

// The codes of a matrix that is in another piece, or not in the stack at all, are ABSENT.
fn place_of(matrix: u32) -> Place {
    if matrix >= arguments.matrices { return Place(ABSENT, ABSENT); }
    if arguments.matrices == 1u { return Place(arguments.codes_start, arguments.scales_start); }
    return Place(places[matrix].x, places[matrix].y);
}

// The word that holds a byte of the codes.
fn code_word(byte: u32) -> u32 {
    return codes[byte / (4u * LOAD_WORDS)][byte / 4u % LOAD_WORDS];
}

// Sixteen bytes of the codes.
fn code_chunk(byte: u32) -> vec4u {
    let index = byte / (4u * LOAD_WORDS);
    let low = codes[index];
    let high = codes[index + 4u / LOAD_WORDS - 1u];
    return vec4(low.x, low.y, high[LOAD_WORDS - 2u], high[LOAD_WORDS - 1u]);
}

// The offset of the word that holds a weight.
fn code_offset(place: Place, row: u32, column: u32) -> u32 {
    let columns = arguments.columns;
    if FORMAT == F32 { return place.codes + (row * columns + column) * 4u; }
    if FORMAT == BF16 { return place.codes + (row * columns + column) * 2u; }
    if FORMAT == MXFP4 { return place.codes + row * (columns / 2u) + column / 2u; }
    if FORMAT == FP8 { return place.codes + row * columns + column; }
    let per_word = select(8u, 4u, FORMAT == INT8);
    return place.codes + ((row / PANEL * (columns / per_word) + column / per_word) * PANEL + row % PANEL) * 4u;
}

fn from_bf16_pair(word: u32) -> vec2f {
    return bitcast<vec2f>(vec2(word << 16u, word & 0xffff0000u));
}

fn from_bf16(chunk: vec4u) -> mat2x4f {
    return mat2x4f(
        vec4(from_bf16_pair(chunk.x), from_bf16_pair(chunk.y)), vec4(from_bf16_pair(chunk.z), from_bf16_pair(chunk.w)));
}

// Hides constants from the compiler, which then keeps them in registers. An instruction has room for only one constant,
// so this lets one instruction both mask and merge.
fn opaque(constants: vec4u) -> vec4u {
    return constants + (arguments.columns >> 31u);
}

// Integers are widened by writing them into the mantissa of a power of two, since conversions run at an eighth of the
// rate of multiply-adds on some GPUs.
fn from_int8(word: u32) -> vec4f {
    let bytes = vec4(word, word, word >> 16u, word >> 16u) & vec4(0xffu, 0xff00u, 0xffu, 0xff00u);
    let biased = bitcast<vec4f>(bytes ^ opaque(vec4(0x4b000080u, 0x47008000u, 0x4b000080u, 0x47008000u)));
    return biased - vec4(8388736.0, 32896.0, 8388736.0, 32896.0);
}

fn from_lowest_nibbles(word: u32) -> vec4f {
    let nibbles = vec4(word) & vec4(0xfu, 0xf0u, 0xf00u, 0xf000u);
    let biased = bitcast<vec4f>(nibbles ^ opaque(vec4(0x4b000000u, 0x49000000u, 0x47000000u, 0x45000000u)));
    return biased - vec4(8388616.0, 524296.0, 32776.0, 2056.0);
}

fn from_int4(word: u32) -> mat2x4f {
    return mat2x4f(from_lowest_nibbles(word), from_lowest_nibbles(word >> 16u));
}

// The factor that `from_mxfp4` leaves out.
const MXFP4_FACTOR = 16384.0;

// A code whose sign, exponent and mantissa are moved to their places in a half-precision number is that number.
fn from_mxfp4(word: u32) -> mat2x4f {
    let even = ((word << 1u) & 0x7f7f7f7fu) | ((word << 4u) & 0x80808080u);
    let odd = ((word >> 3u) & 0x7f7f7f7fu) | (word & 0x80808080u);
    let halves = vec4(even << 8u, odd << 8u, even, odd) & vec4(0x8e008e00u);
    let pairs = mat4x2f(
        unpack2x16float(halves.x), unpack2x16float(halves.y), unpack2x16float(halves.z), unpack2x16float(halves.w));
    return transpose(pairs);
}

// The factor that `from_fp8` leaves out.
const FP8_FACTOR = 256.0;

// The same for four E4M3 codes. Only NaN carries into the exponent's highest bit.
fn from_fp8(word: u32) -> vec4f {
    let spread = vec2(word << 8u, word);
    let magnitudes = (spread >> vec2(1u)) & vec2(0x3f803f80u);
    let halves = magnitudes | (spread & vec2(0x80008000u)) | ((magnitudes + 0x00800080u) & vec2(0x40004000u));
    let even = unpack2x16float(halves.x);
    let odd = unpack2x16float(halves.y);
    return vec4(even.x, odd.x, even.y, odd.y);
}

// The scale of a weight's block, times FP8_FACTOR.
fn fp8_scale(place: Place, row: u32, column: u32) -> f32 {
    let block = row / SCALED_ROWS * divide_up(arguments.columns, SCALED_COLUMNS) + column / SCALED_COLUMNS;
    return bitcast<f32>(scales[place.scales / 4u + block]) * FP8_FACTOR;
}

// The byte offsets of the scales of four rows.
fn mxfp4_scale_offsets(place: Place, rows: vec4u, group: u32) -> vec4u {
    return place.scales + rows * (arguments.columns / GROUP) + group;
}

// The scales at those offsets, from the words that hold them.
fn mxfp4_scales(words: vec4u, offsets: vec4u) -> vec4f {
    return bitcast<vec4f>(((words >> (offsets % 4u * 8u)) & vec4(255u)) << vec4(23u));
}

// The word that holds the scales of an even row and the next, in the integer formats.
fn panel_scale_index(place: Place, row: u32, group: u32) -> u32 {
    let block = row / PANEL * (arguments.columns / GROUP) + group;
    return place.scales / 4u + (block * PANEL + row % PANEL) / 2u;
}

// The scale of a row, in the formats that have one for each.
fn row_scale(row: u32) -> f32 {
    return bitcast<f32>(scales[arguments.scales_start / 4u + row]);
}

// Eight weights of a row whose length, like `column` and any block's width, is a multiple of eight.
fn weight_octet(place: Place, row: u32, column: u32) -> mat2x4f {
    let byte = code_offset(place, row, column);
    if FORMAT == F32 { return mat2x4f(bitcast<vec4f>(code_chunk(byte)), bitcast<vec4f>(code_chunk(byte + 16u))); }
    if FORMAT == BF16 { return from_bf16(code_chunk(byte)); }
    let word = code_word(byte);
    if FORMAT == FP8 { return mat2x4f(from_fp8(word), from_fp8(code_word(byte + 4u))) * fp8_scale(place, row, column); }
    if FORMAT == MXFP4 {
        let offset = mxfp4_scale_offsets(place, vec4(row), column / GROUP);
        return from_mxfp4(word) * MXFP4_FACTOR * mxfp4_scales(vec4(scales[offset.x / 4u]), offset).x;
    }
    let pair = from_bf16_pair(scales[panel_scale_index(place, row, column / GROUP)]);
    let scale = select(pair.x, pair.y, row % 2u == 1u);
    if FORMAT == INT8 { return mat2x4f(from_int8(word), from_int8(code_word(byte + 4u * PANEL))) * scale; }
    return from_int4(word) * scale;
}

// One weight of F32, BF16 or FP8.
fn float_weight(place: Place, row: u32, wanted: u32) -> f32 {
    let column = min(wanted, arguments.columns - 1u);
    let byte = code_offset(place, row, column);
    let word = code_word(byte);
    if FORMAT == F32 { return bitcast<f32>(word); }
    if FORMAT == FP8 { return from_fp8(word >> (byte % 4u * 8u)).x * fp8_scale(place, row, column); }
    return from_bf16_pair(word >> (byte % 4u * 8u)).x;
}

// Four weights of any row, from a multiple of four, with zeros after the row's end.
fn weight_quad(place: Place, row: u32, column: u32) -> vec4f {
    if FORMAT == F32 || FORMAT == BF16 || FORMAT == FP8 {
        let quad = vec4(
            float_weight(place, row, column), float_weight(place, row, column + 1u),
            float_weight(place, row, column + 2u), float_weight(place, row, column + 3u));
        return first_of(quad, arguments.columns - column);
    }
    let octet = weight_octet(place, row, column / 8u * 8u);
    return select(octet[0], octet[1], column % 8u == 4u);
}
