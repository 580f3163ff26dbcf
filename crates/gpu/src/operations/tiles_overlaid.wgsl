// `tiles.wgsl` for kernels that never need `halves` and `floats` at once, in one array. Metal cannot load matrices
// from it.

var<workgroup> overlaid: array<vec4f, max(HALVES / 8u, FLOATS / 4u)>;

fn set_halves_octet(index: u32, low: vec4<f16>, high: vec4<f16>) {
    overlaid[index / 8u] = vec4(bitcast<vec2f>(low), bitcast<vec2f>(high));
}

fn floats_quad(index: u32) -> vec4f {
    return overlaid[index / 4u];
}

fn set_floats_quad(index: u32, quad: vec4f) {
    overlaid[index / 4u] = quad;
}

fn load_left(index: u32, stride: u32) -> Left {
    return coopLoadT<Left>(&overlaid[index / 8u], stride / 8u);
}

fn load_right(index: u32, stride: u32) -> Right {
    return coopLoad<Right>(&overlaid[index / 8u], stride / 8u);
}

fn store_sums(index: u32, stride: u32, sums: Sums) {
    // naga fails on arithmetic in the arguments of a store.
    let first = index / 4u;
    let quads = stride / 4u;
    coopStoreT(sums, &overlaid[first], quads);
}
