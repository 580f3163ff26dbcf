// Workgroup memory that cooperative matrices are loaded from and stored to. A kernel states HALVES and FLOATS.
// Indices and strides count values, and are multiples of 16 bytes for matrices, and of four values for quads.

var<workgroup> halves: array<f16, HALVES>;
var<workgroup> floats: array<f32, FLOATS>;

fn set_halves(index: u32, quad: vec4<f16>) {
    halves[index] = quad.x;
    halves[index + 1u] = quad.y;
    halves[index + 2u] = quad.z;
    halves[index + 3u] = quad.w;
}

fn set_floats_quad(index: u32, quad: vec4f) {
    floats[index] = quad.x;
    floats[index + 1u] = quad.y;
    floats[index + 2u] = quad.z;
    floats[index + 3u] = quad.w;
}

fn floats_quad(index: u32) -> vec4f {
    return vec4(floats[index], floats[index + 1u], floats[index + 2u], floats[index + 3u]);
}

// Both operands lie with the terms of a sum side by side, so a product is `left * transpose(right)` as they lie.
fn load_left(index: u32, stride: u32) -> Left {
    return coopLoadT<Left>(&halves[index], stride);
}

fn load_right(index: u32, stride: u32) -> Right {
    return coopLoad<Right>(&halves[index], stride);
}

fn store_sums(index: u32, stride: u32, sums: Sums) {
    coopStoreT(sums, &floats[index], stride);
}
