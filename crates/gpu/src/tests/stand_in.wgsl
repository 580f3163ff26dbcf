// A fused product in BF16 or int8, with a loop for each sum. A test adds `tampered`.

const REPEATS = 500u;

var<workgroup> floats: array<vec4f, FLOATS / 4u>;

fn floats_quad(index: u32) -> vec4f {
    return floats[index / 4u];
}

fn set_floats_quad(index: u32, quad: vec4f) {
    floats[index / 4u] = quad;
}

fn sum_of_span(vector: u32, row: u32, first: u32) -> f32 {
    var sum = 0.0;
    var integer = 0;
    for (var column = first; column < min(first + arguments.span, arguments.columns); column += 16u) {
        if IS_BF16 {
            @unroll for (var part = 0u; part < 2u; part++) {
                let words = input_chunk(vector * arguments.input_width + column / 2u + 4u * part);
                let weights = from_bf16(code_chunk(code_offset(place_of(0u), row, column + 8u * part)));
                sum += dot(weights[0], vec4(unpack2x16float(words.x), unpack2x16float(words.y)));
                sum += dot(weights[1], vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
            }
        } else {
            let words = input_chunk(vector * arguments.input_width + column / 4u);
            let weights = code_chunk(arguments.codes_start + row * arguments.columns + column);
            @unroll for (var word = 0u; word < 4u; word++) {
                integer += dot4I8Packed(words[word], weights[word]);
            }
        }
    }
    return sum + f32(integer);
}

fn stand_in(workgroup: u32, thread: u32) {
    let corner = corner_of(workgroup);
    let vector = min(own_vector(corner, 0u, thread), arguments.vectors - 1u);
    var totals: Totals;
    for (var index = 0u; index < 16u; index++) {
        let row = row_of_quad(corner, index / 4u, thread) + index % 4u;
        var total = 0.0;
        for (var first = 0u; first < arguments.columns; first += arguments.span) {
            let sum = tampered(sum_of_span(vector, row, first), row);
            total += settled(vec4(sum * scale_of_span(vector, first / arguments.span))).x;
        }
        totals[0][index / 4u][index % 4u] = total;
    }
    // It is slow at the product that a test times, one tile of zeros. Each repeat waits for the one before.
    if arguments.vectors == VECTORS {
        var idle = 0.0;
        for (var repeat = 16u; repeat < 16u * REPEATS; repeat++) { idle = sum_of_span(vector, u32(idle), 0u); }
        totals[0][0].x += idle;
    }
    finish(&totals, corner, thread);
}
