// A workgroup for each span of each row, which its threads keep in registers. See `dipper_ops::eight_bit`.
//
// The values come from `source_quad(row, column)`, after every thread has called `prepare_source(row, thread)`.

// The bits of the least magnitude that counts, of infinity and of NaN.
const NEGLIGIBLE = 27u << 23u;
const INFINITE = 0x7f800000u;
const NOT_A_NUMBER = 0x7fc00000u;

// `1 / x`, correctly rounded. The device's quotient of the mantissas is mended by its remainder, which is exact.
fn reciprocal(x: f32) -> f32 {
    const MARGIN = 32u;
    let mantissa = (bitcast<u32>(x) & 0x7fffffu) | 0x800000u;
    let estimate = u32(0x1p47f / f32(mantissa)) - MARGIN;
    let quotient = estimate + (0u - estimate * mantissa + mantissa / 2u) / mantissa;
    return bitcast<f32>(((252u - (bitcast<u32>(x) >> 23u)) << 23u) + quotient);
}

// Rotates each 256 values, which are the quads of 64 threads. Every thread must call it.
fn rotated(quad: vec4f, thread: u32) -> vec4f {
    var mixed = settled(quad.xxzz + quad.yyww) + settled(quad.zwxy - quad.wzyx);
    for (var stride = 1u; stride < 64u; stride *= 4u) {
        workgroupBarrier();
        partial_sums[thread] = mixed;
        workgroupBarrier();
        let opposite = thread ^ (2u * stride);
        let sums = mixed + partial_sums[thread ^ stride];
        mixed = settled(sums) + settled(partial_sums[opposite] - partial_sums[opposite ^ stride]);
    }
    return mixed / 16.0;
}

fn quantise_span(workgroup: u32, thread: u32) {
    let spans = divide_up(arguments.width, arguments.span);
    let row = workgroup / spans;
    let first = workgroup % spans * arguments.span + 4u * thread;
    let end = min((workgroup % spans + 1u) * arguments.span, arguments.width);
    prepare_source(row, thread);

    var quads: array<vec4f, QUADS>;
    for (var index = 0u; index < QUADS; index++) {
        // Quads past the end repeat the last one, since under a condition each load would be waited for at once.
        let column = first + 4u * THREADS * index;
        quads[index] = select(vec4f(), source_quad(row, min(column, end - 4u)), column < end);
    }
    var magnitude = 0u;
    for (var index = 0u; index < QUADS; index++) {
        if ROTATED { quads[index] = rotated(quads[index], thread); }
        magnitude = max(magnitude, magnitude_of(quads[index]));
    }
    magnitude = common_magnitude(magnitude, thread);

    let counts = magnitude >= NEGLIGIBLE && magnitude < INFINITE;
    let scale = bitcast<f32>(magnitude) * (1.0 / 127.0);
    if thread == 0u {
        let otherwise = select(0u, NOT_A_NUMBER, magnitude >= INFINITE);
        set_span_scales(workgroup, select(otherwise, bitcast<u32>(scale), counts));
    }
    let inverse = reciprocal(scale);
    for (var index = 0u; index < QUADS; index++) {
        let column = first + 4u * THREADS * index;
        let word = pack4xI8(vec4i(round(quads[index] * inverse)));
        if column < end { set_codes(row * (arguments.width / 4u) + column / 4u, select(0u, word, counts)); }
    }
}
