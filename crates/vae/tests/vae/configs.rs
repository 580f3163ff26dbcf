//! What the autoencoders make of configs, the released ones among them.

use std::collections::BTreeMap;

use dipper_checkpoint::Config;
use dipper_golden::{Suite, manifest, released};
use dipper_network::{Folder, Layout, Part};
use dipper_vae::{AudioVae, VideoVae, files};
use serde_json::{Value, json};

fn released_folder(layout: Layout) -> Folder {
    Folder::new(released(layout.pick("", "FL2VA")), layout)
}

fn check_manifest(file: &str, parts: [&Part; 2], unused: &[&str]) {
    let mut expected = manifest(file);
    unused.iter().for_each(|name| assert!(expected.remove(*name).is_some(), "{name}"));
    let mut demanded = BTreeMap::new();
    for demand in parts.into_iter().flat_map(Part::demands) {
        let kind = (format!("{:?}", demand.dtype), demand.shape);
        assert_eq!(expected.get(&demand.name), Some(&kind), "{}", demand.name);
        demanded.insert(demand.name, kind);
    }
    assert_eq!(expected.keys().find(|name| !demanded.contains_key(*name)), None);
}

#[test]
#[ignore = "needs ../shared"]
fn the_released_configs_demand_the_released_tensors() {
    for layout in [Layout::Diffusers, Layout::Original] {
        let folder = released_folder(layout);
        let (video, audio) = (VideoVae::new(&folder).unwrap(), AudioVae::new(&folder).unwrap());
        let file = layout.pick("video_vae.diffusers.json", "video_vae.original.json");
        check_manifest(file, [video.encoder.part(), video.decoder.part()], layout.pick(&[], &["decoder.mask_token"]));
        let unused = ["logs_proj.weight", "logs_proj.bias"];
        check_manifest("audio_vae.json.gz", [audio.encoder.part(), audio.decoder.part()], &unused);
        assert_eq!((audio.channels, audio.rate, audio.hop), (32, 32000, 800));
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_released_sizes_leave_room_for_weights() {
    let folder = released_folder(Layout::Original);
    let (video, audio) = (VideoVae::new(&folder).unwrap(), AudioVae::new(&folder).unwrap());
    let (small, large, picture, footage) = ([24, 7, 32, 32], [24, 37, 48, 84], [[1, 2048, 8192]], [[362, 768, 1344]]);
    for (name, needs, work) in [
        ("decode 512×512×22", video.decoder.needs(small), video.decoder.work(small)),
        ("decode 1344×768×124", video.decoder.needs(large), video.decoder.work(large)),
        ("encode 8192×2048", video.encoder.needs(&picture), video.encoder.work(&picture)),
        ("encode 1344×768×362", video.encoder.needs(&footage), video.encoder.work(&footage)),
        ("decode 15 s of sound", audio.decoder.needs(603), audio.decoder.work(603)),
        ("encode 15 s of sound", audio.encoder.needs(&[482_400]), audio.encoder.work(&[482_400])),
    ] {
        println!("{name}: {needs:?}, {:.2} TFLOP", 2e-12 * work as f64);
        assert!(needs.device <= 2 << 30 && needs.host <= 3 << 29, "{name}");
    }
    // The specification's figures.
    assert_eq!([small, large].map(|shape| (2e-12 * video.decoder.work(shape) as f64).round()), [87.0, 1893.0]);
}

fn check_files(suite: &Suite, layout: Layout) {
    let (folder, files) = (suite.folder(layout), files(layout));
    // Nothing but the listed configs can be read.
    let mut described = Folder::new("no such folder", layout);
    described.configs.extend(files.configs.iter().map(|file| (*file, folder.config(file).unwrap())));
    let (video, audio) = (VideoVae::new(&described).unwrap(), AudioVae::new(&described).unwrap());
    let parts = [video.decoder.part(), audio.decoder.part()];
    assert_eq!(parts.map(|part| format!("{}/{}", part.folder, part.stem)), files.checkpoints);
}

#[test]
fn the_listed_files_suffice() {
    check_files(&Suite::fixture(), Layout::Diffusers);
}

#[test]
#[ignore = "needs ../shared"]
fn the_listed_files_suffice_in_the_original_layout() {
    check_files(&Suite::shared(), Layout::Original);
}

/// Changes one value of a config at a time, given by its path, and expects a refusal that names its file and key.
fn check_refusals(folder: &Folder, file: &'static str, changes: &[(&str, Value)]) {
    for (path, value) in changes {
        let (mut folder, mut json) = (folder.clone(), folder.config(file).unwrap().json().clone());
        *path.split('.').fold(&mut json, |json, key| &mut json[key]) = value.clone();
        folder.configs.insert(file, Config::parse(&json.to_string(), file).unwrap());
        let refusal = VideoVae::new(&folder).err().or(AudioVae::new(&folder).err()).expect(path).to_string();
        assert!(refusal.contains(file) && refusal.contains(&format!("`{path}`")), "{path}: {refusal}");
    }
}

#[test]
fn unsupported_values_are_refused_by_name() {
    let folder = Suite::fixture().folder(Layout::Diffusers);
    let video = [
        ("in_channels", json!(4)),
        ("out_channels", json!(1)),
        ("spatial_padding_mode", json!("zeros")),
        ("block_out_channels", json!([])),
        ("block_out_channels", json!([4, 4, 4, 7])),
        ("spatial_downsample_factors", json!([2, 2, 2, 4])),
        ("spatial_downsample_factors", json!([2, 2, 2, 1])),
        ("temporal_downsample_factors", json!([2, 2])),
        ("layers_per_block", json!(1_000_000)),
        ("norm_eps", json!(0)),
        ("decoder_rope_dim_ratio", json!(0.5)),
        ("decoder_rope_dim_ratio", json!(1.2)),
        ("decoder_rope_theta", json!(-1)),
        ("decoder_num_layers", json!(null)),
        ("token_drop", json!(5)),
        ("token_drop", json!(0)),
        ("latents_mean", json!([0.0])),
        ("latents_std", json!([1, 1, 1, 0, 1, 1])),
    ];
    check_refusals(&folder, "vae/config.json", &video);
    let audio = [
        ("encoder_rates", json!([200, 1])),
        ("decoder_rates", json!([4, 5, 8])),
        ("decoder_kernel_sizes", json!([6, 10, 14])),
        ("decoder_kernel_sizes", json!([2, 11, 14])),
        ("decoder_dim", json!(4)),
        ("latent_dim", json!(31)),
        ("resblock_kernel_sizes", json!([4, 9])),
        ("resblock_dilation_sizes", json!([[1, 4]])),
        ("resblock_dilation_sizes", json!([[1, 4], [0]])),
        ("sampling_rate", json!(0)),
    ];
    check_refusals(&folder, "audio_vae/config.json", &audio);
}

#[test]
#[ignore = "needs ../shared"]
fn unsupported_values_of_the_original_layout_are_refused_by_name() {
    let folder = released_folder(Layout::Original);
    let outer = [
        ("vae_decoder_tiling", json!(0)),
        ("vae_tile_size", json!(250)),
        ("vae_tile_overlap_min", json!(256)),
        ("latent_channels", json!(16)),
    ];
    check_refusals(&folder, "video_vae/config.json", &outer);
    let source = [
        ("causal_decoder", json!(true)),
        ("padding_mode_t", json!("replicate")),
        ("vae_ratio", json!(8)),
        ("vit_decoder_kwargs.qk_norm_affine", json!(true)),
    ];
    check_refusals(&folder, "video_vae/source/config.json", &source);
    let audio = [("metadata.kwargs.decoder_type", json!("dac")), ("metadata.kwargs.sample_rate", json!(44100))];
    check_refusals(&folder, "audio_vae/metadata.json", &audio);
}
