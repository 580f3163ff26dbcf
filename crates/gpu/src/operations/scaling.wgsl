// Powers of two that bring values into the range of FP16: see `cooperative.rs`.

// The bits of a magnitude, which are ordered as the magnitudes are, with infinity and NaN last.
fn magnitude_of(quad: vec4f) -> u32 {
    let bits = bitcast<vec4u>(quad) & vec4(0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// What to divide a magnitude by, so that it lies between 2^14 and 2^15.
fn scale_for(magnitude: u32) -> f32 {
    return bitcast<f32>((max(magnitude >> 23u, 15u) - 14u) << 23u);
}

fn inverse_of(scale: f32) -> f32 {
    return bitcast<f32>(0x7f000000u - bitcast<u32>(scale));
}

var<workgroup> largest_magnitude: atomic<u32>;

// The largest of the threads' magnitudes. Every thread must call it, and only once.
fn common_magnitude(magnitude: u32, thread: u32) -> u32 {
    if thread == 0u { atomicStore(&largest_magnitude, 0u); }
    workgroupBarrier();
    atomicMax(&largest_magnitude, magnitude);
    workgroupBarrier();
    return atomicLoad(&largest_magnitude);
}

fn common_scale(magnitude: u32, thread: u32) -> f32 {
    return scale_for(common_magnitude(magnitude, thread));
}

fn pack_octet(low: vec4f, high: vec4f) -> vec4u {
    return vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}
