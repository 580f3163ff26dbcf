// `tiles.wgsl` with arrays of quads, with which products on NVIDIA's GPUs are an eighth faster. Metal cannot load
// matrices from them.

var<workgroup> halves: array<vec4<f16>, HALVES / 4u>;
var<workgroup> floats: array<vec4f, FLOATS / 4u>;

fn set_halves(index: u32, quad: vec4<f16>) {
    halves[index / 4u] = quad;
}

fn set_floats_quad(index: u32, quad: vec4f) {
    floats[index / 4u] = quad;
}

fn floats_quad(index: u32) -> vec4f {
    return floats[index / 4u];
}

fn load_left(index: u32, stride: u32) -> Left {
    return coopLoadT<Left>(&halves[index / 4u], stride / 4u);
}

fn load_right(index: u32, stride: u32) -> Right {
    return coopLoad<Right>(&halves[index / 4u], stride / 4u);
}

fn store_sums(index: u32, stride: u32, sums: Sums) {
    // naga fails on arithmetic in the arguments of a store.
    let first = index / 4u;
    let quads = stride / 4u;
    coopStoreT(sums, &floats[first], quads);
}
