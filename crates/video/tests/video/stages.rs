//! The transformer and the host's arithmetic, one stage at a time, against diffusers.

use dipper_golden::{Hardware, Rig, Suite, Tensors, assert_close};
use dipper_media::{Filter, Picture};
use dipper_network::Layout;
use dipper_stream::Precision;
use dipper_video::files::released;
use dipper_video::geometry::{CANVAS_SHORT_EDGE, REFERENCE_SHORT_EDGE, cover};
use dipper_video::packing::{Extent, Packing, Role, Source};
use dipper_video::schedule::{Entry, Schedule, Tag};
use dipper_video::transformer::{Modulations, Transformer};
use dipper_video::{Generator, Model, Task};

pub fn largest_difference(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let differences = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
    differences.max_by(f32::total_cmp).unwrap()
}

/// The stage's hand-made sequence. A row's choice counts through all timesteps and tags.
fn packing_of(golden: &Tensors) -> Packing {
    let (tags, timesteps, positions) =
        (golden.ids("row_tags"), golden.ids("row_timestep_index"), golden.values("row_positions"));
    let mut packing = Packing::default();
    for (row, position) in positions.as_chunks::<3>().0.iter().enumerate() {
        let lists =
            [(Source::Text, "text_indices"), (Source::Video, "video_indices"), (Source::Audio, "audio_indices")];
        let is_next =
            |(source, list): &(Source, &str)| golden.ids(list).get(packing.count(*source)) == Some(&(row as u32));
        let (source, _) = lists.into_iter().find(is_next).unwrap();
        packing.push(source, 3 * timesteps[row] + tags[row], position.map(f64::from));
    }
    packing
}

fn check_forward(suite: &Suite, hardware: Hardware) {
    let golden = suite.tensors(&suite.stage("dit_forward")["file"]);
    let entries =
        golden.values("timesteps").into_iter().flat_map(|timestep| Tag::ALL.map(|tag| Entry { timestep, tag }));
    let (entries, packing): (Vec<_>, _) = (entries.collect(), packing_of(&golden));
    for (layout, precision) in [Layout::Diffusers, Layout::Original]
        .map(|layout| [(layout, Precision::Exact), (layout, Precision::Native)])
        .concat()
    {
        let (folder, mut rig) = (suite.folder(layout), Rig::new(hardware, precision));
        let Transformer { sizes, refiner, modulator, denoiser } = Transformer::new(&folder, Task::Text).unwrap();
        let needs = refiner.needs(packing.count(Source::Text));
        let (text, refined) =
            rig.run(&folder, &refiner.part, needs, |stage| refiner.run(stage, &golden.values("prompt_embeds")));
        let (values, modulated) =
            rig.run(&folder, &modulator.part, modulator.needs(&entries), |stage| modulator.run(stage, &entries));
        let (width, rows) = (sizes.block.width, ["video_rows", "audio_rows"].map(|name| golden.values(name)));
        let table = Modulations { entries: entries.clone(), values }.table(&entries, width);
        let (_, denoised) = rig.run(&folder, &denoiser.part, denoiser.needs(&packing, entries.len(), 1), |stage| {
            let workspace = denoiser.prepare(stage, &packing, entries.len(), &text)?;
            denoiser.run(stage, &workspace, &rows, &table)
        });

        let shown = [refined, modulated, denoised].map(|trace| trace.results).into_iter().flatten();
        let mut shown: std::collections::BTreeMap<_, _> = shown.collect();
        let blocks = (0..sizes.blocks).map(|index| format!("block.{index}"));
        let others =
            ["refined_text", "time_embedding", "block.0.modulation", "packed", "video_velocity", "audio_velocity"];
        for name in blocks.chain(others.map(String::from)) {
            assert_close(&name, &shown[&name], &golden.values(&name), rig.limit());
        }
        // Attention's output exists only inside its operation, so it is compared behind its gate.
        let (modulation, output) = (golden.values("block.0.modulation"), golden.values("block.0.attention_out"));
        let gate = |index: usize| modulation[(6 * packing.choices[index / width] as usize + 2) * width + index % width];
        let expected: Vec<_> = output.iter().enumerate().map(|(index, value)| gate(index) * value).collect();
        let mut update = shown.remove("block.0.attended").unwrap();
        update.iter_mut().zip(&shown["packed"]).for_each(|(after, before)| *after -= before);
        assert_close("block.0.attention_out", &update, &expected, rig.limit());
    }
}

fn check_host_arithmetic(suite: &Suite) {
    let tensors = |stage: &str| suite.tensors(&suite.stage(stage)["file"]);
    let Model { geometry, shifts, .. } = Model::read(suite.folder(Layout::Diffusers), Task::Text).unwrap();

    let sigmas = tensors("sigmas");
    for name in sigmas.names() {
        let (stream, steps) = name.split_once('.').unwrap();
        let Schedule { video, audio, .. } = Schedule::new(steps.parse().unwrap(), shifts);
        assert!(
            largest_difference(if stream == "video" { &video } else { &audio }, &sigmas.values(&name)) <= 1e-6,
            "{name}"
        );
    }

    let (draws, mut generator) = (tensors("torch_randn"), Generator::new(42));
    for expected in ["first", "second"].map(|name| draws.values(name)) {
        assert!(largest_difference(&generator.normal(expected.len()), &expected) <= 1e-5);
    }

    let keyframes = [Role::First, Role::Last].map(|role| Extent { role, clip: Some([1, 768, 1344]), audio_latents: 0 });
    let (packing, stage) =
        (Packing::new(&geometry, &[false; 7], &keyframes, [124, 768, 1344]), suite.stage("layout_full_size"));
    let sampled: Vec<_> =
        packing.positions.iter().step_by(stage["stride"].as_u64().unwrap() as usize).flatten().copied().collect();
    assert_eq!(packing.rows(), stage["total_rows"]);
    assert!(largest_difference(&sampled, &tensors("layout_full_size").values("row_positions")) <= 1e-4);

    let photo = |name: &str| Picture::read(&suite.golden.join("inputs").join(name)).unwrap();
    let fitted = [
        ("stretch", photo("photo_75x53.png").resize(64, 32, Filter::Lanczos)),
        ("cover", cover(&photo("photo_50x70.png"), [64, 32])),
    ];
    for (name, picture) in fitted {
        let pixels: Vec<f32> = picture.pixels.into_iter().map(f32::from).collect();
        assert!(largest_difference(&pixels, &tensors("resize").values(name)) <= 2.0, "{name}");
    }

    let tables = suite.json(&suite.stage("geometry")["file"]);
    let rows = |name: &str| serde_json::from_value::<Vec<[usize; 4]>>(tables[name]["rows"].clone()).unwrap();
    let released = released::model(Task::Text, None).unwrap().geometry;
    for [across, down, width, height] in rows("canvas") {
        assert_eq!(released.canvas(across as f64 / down as f64, CANVAS_SHORT_EDGE), [width, height]);
    }
    for [asked, frames, video, audio] in rows("frames") {
        let found = [
            released.frames_at_least(asked),
            released.video_shape([frames, 32, 32])[1],
            released.audio_shape(frames)[2],
        ];
        assert_eq!(found, [frames, video, audio]);
    }
    for [width, height, fitted @ ..] in rows("reference_image_size") {
        assert_eq!(released.reference_size([width, height], REFERENCE_SHORT_EDGE), fitted);
    }
}

#[test]
fn the_transformer_matches_diffusers_from_both_layouts() {
    check_forward(&Suite::fixture(), Hardware::Cpu);
}

#[test]
#[ignore = "needs ../shared"]
fn the_shared_transformer_matches() {
    check_forward(&Suite::shared(), Hardware::Cpu);
}

#[test]
#[ignore = "needs ../shared, and a Vulkan or Metal device"]
fn both_transformers_match_on_a_gpu() {
    [Suite::fixture(), Suite::shared()].iter().for_each(|suite| check_forward(suite, Hardware::Gpu));
}

#[test]
#[ignore = "needs ../shared and a CUDA device"]
fn both_transformers_match_on_cuda() {
    [Suite::fixture(), Suite::shared()].iter().for_each(|suite| check_forward(suite, Hardware::Cuda));
}

#[test]
fn schedules_noise_positions_and_sizes_match_diffusers() {
    check_host_arithmetic(&Suite::fixture());
}

#[test]
#[ignore = "needs ../shared"]
fn the_shared_schedules_noise_positions_and_sizes_match() {
    check_host_arithmetic(&Suite::shared());
}
