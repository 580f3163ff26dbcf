//! Where each layer of the transformer lies in each layout, so that rows can be carried from one to another.

use dipper_network::{Layout, QkvRows};

use crate::schedule::Tag;
use crate::transformer::{Sizes, TimeInput};

/// One layer's rows in a tensor, which others may share.
pub(super) struct Place {
    /// The tensor's name without `.weight`.
    pub name: String,
    /// The shape of the tensor: `[rows, columns]`, or `[rows]` for a norm.
    pub shape: Vec<usize>,
    pub has_bias: bool,
    /// Where each run of the layer's rows starts. A layer has as many, and as long ones, in every layout.
    pub starts: Vec<usize>,
    pub run_rows: usize,
}

impl Place {
    pub fn is_fused_qkv(&self) -> bool {
        self.name.ends_with("qkv_proj")
    }

    pub fn is_adaln(&self) -> bool {
        self.name.ends_with(".linear")
    }
}

/// Every layer, in an order that is the same for all layouts.
pub(super) fn places(sizes: &Sizes, layout: Layout, qkv_rows: QkvRows) -> Vec<Place> {
    let (block, width, time_width) = (sizes.block, sizes.block.width, sizes.time_width);
    let (heads_width, inner) = (block.attention_widths()[0], block.inner_width);
    let whole = |prefix: &str, [diffusers, original]: [&str; 2], shape: &[usize], has_bias: bool| {
        let name = format!("{prefix}{}", layout.pick(diffusers, original));
        Place { name, shape: shape.to_vec(), has_bias, starts: vec![0], run_rows: shape[0] }
    };
    let mut places = vec![
        whole("", ["proj_in", "video_patch_proj"], &[width, sizes.patch_width()], true),
        whole("", ["audio_proj_in", "audio_patch_proj"], &[width, sizes.audio_channels], true),
        whole("", ["context_embedder", "condition_proj"], &[width, sizes.text_width], true),
        whole("", ["token_refiner.final_norm"; 2], &[width], false),
        whole("", ["norm_out.norm", "final_layer.norm"], &[width], false),
        whole("", ["norm_out.linear", "final_layer.adaln_proj.linear"], &[2 * width, time_width], true),
        whole("", ["proj_out", "final_layer.video_out"], &[sizes.patch_width(), width], true),
        whole("", ["audio_proj_out", "final_layer.audio_out"], &[sizes.audio_channels, width], true),
    ];
    if let TimeInput::Network { sinusoids, inner } = sizes.time_input {
        places.push(whole("time_embedder.", ["linear_1", "proj_in"], &[inner, sinusoids], true));
        places.push(whole("time_embedder.", ["linear_2", "proj_out"], &[time_width, inner], true));
    }

    let lists = layout.pick(["token_refiner.refiner_blocks", "transformer_blocks"], ["token_refiner.blocks", "blocks"]);
    for (list, count, is_steered) in [(lists[0], sizes.refiner_blocks, false), (lists[1], sizes.blocks, true)] {
        for prefix in (0..count).map(|index| format!("{list}.{index}.")) {
            for (part, name) in ["attn.to_q", "attn.to_k", "attn.to_v"].into_iter().enumerate() {
                let start = |head: usize| match (layout, qkv_rows) {
                    (Layout::Diffusers, _) => head * block.head_width,
                    (_, QkvRows::Stacked) => part * heads_width + head * block.head_width,
                    (_, QkvRows::Interleaved) => (3 * head + part) * block.head_width,
                };
                let tensor = whole(&prefix, [name, "attn.qkv_proj"], &[layout.pick(1, 3) * heads_width, width], false);
                places.push(Place {
                    starts: (0..block.heads).map(start).collect(),
                    run_rows: block.head_width,
                    ..tensor
                });
            }
            // The gate, and then the other half.
            for start in layout.pick([inner, 0], [0, inner]) {
                let tensor = whole(&prefix, ["ff.net.0.proj", "mlp.fc1"], &[2 * inner, width], false);
                places.push(Place { starts: vec![start], run_rows: inner, ..tensor });
            }
            places.extend([
                whole(&prefix, ["attn.to_out.0", "attn.out_proj"], &[width, heads_width], false),
                whole(&prefix, ["ff.net.2", "mlp.fc2"], &[width, inner], false),
                whole(&prefix, ["attn.norm_q", "attn.q_norm"], &[block.head_width], false),
                whole(&prefix, ["attn.norm_k", "attn.k_norm"], &[block.head_width], false),
                whole(&prefix, ["norm1"; 2], &[width], false),
                whole(&prefix, ["norm2"; 2], &[width], false),
            ]);
            let adaln = || whole(&prefix, ["adaln_proj.linear"; 2], &[6 * Tag::ALL.len() * width, time_width], true);
            places.extend(is_steered.then(adaln));
        }
    }
    places
}
