// Packs a span's keys and values for cooperative matrices, with one scale for each head. A workgroup for each block.
//
// Heads are numbered keys first, then values. `packed` is [head][tile of positions][tile of channels], with a tile of
// keys as [position][channel] and one of values as [channel][position]. What lies past either end is zero.

// Four channels of a head.
fn head_quad(head: u32, position: u32, channel: u32) -> vec4f {
    if position >= arguments.positions || channel >= WIDTH { return vec4f(); }
    let at = (position * arguments.key_heads + head % arguments.key_heads) * WIDTH + channel;
    if head < arguments.key_heads { return keys_quad(at, 4u); }
    return values_quad(at, 4u);
}

fn measure_heads(workgroup: u32, thread: u32) {
    let head = workgroup / arguments.blocks;
    let first = workgroup % arguments.blocks * BLOCK;
    var magnitude = 0u;
    for (var at = 4u * thread; at < BLOCK * WIDTH; at += 4u * THREADS) {
        magnitude = max(magnitude, magnitude_of(head_quad(head, first + at / WIDTH, at % WIDTH)));
    }
    let scale = common_scale(magnitude, thread);
    if thread == 0u { set_workspace(2u * arguments.key_heads + workgroup, scale); }
}

// One channel at four positions.
fn value_column(head: u32, first: u32, channel: u32) -> vec4f {
    if first >= arguments.positions || channel >= WIDTH { return vec4f(); }
    let positions = min(first + vec4(0u, 1u, 2u, 3u), vec4(arguments.positions - 1u));
    let at = (positions * arguments.key_heads + head - arguments.key_heads) * WIDTH + channel;
    return first_of(vec4(values(at.x), values(at.y), values(at.z), values(at.w)), arguments.positions - first);
}

fn pack_heads(workgroup: u32, thread: u32) {
    let head = workgroup / arguments.blocks;
    var scale = 0.0;
    for (var block = 0u; block < arguments.blocks; block++) {
        scale = max(scale, workspace(2u * arguments.key_heads + head * arguments.blocks + block));
    }
    if thread == 0u && workgroup % arguments.blocks == 0u { set_workspace(head, scale); }

    for (var at = 8u * thread; at < BLOCK * PADDED; at += 8u * THREADS) {
        let position = workgroup % arguments.blocks * BLOCK + at / (TILE * PADDED) * TILE;
        let channel = at % (TILE * PADDED) / (TILE * TILE) * TILE;
        let line = at / TILE % TILE;
        var octet: mat2x4f;
        if head < arguments.key_heads {
            octet[0] = head_quad(head, position + line, channel + at % TILE);
            octet[1] = head_quad(head, position + line, channel + at % TILE + 4u);
        } else {
            octet[0] = value_column(head, position + at % TILE, channel + line);
            octet[1] = value_column(head, position + at % TILE + 4u, channel + line);
        }
        octet *= inverse_of(scale);
        packed[(workgroup * BLOCK * PADDED + at) / 8u] = pack_octet(octet[0], octet[1]);
    }
}
