//! What the released configs demand, against the lists of the real tensors.

use std::collections::BTreeMap;

use dipper_golden::{manifest, released};
use dipper_network::{Layout, Part};
use dipper_video::files::{folders, released::model};
use dipper_video::{Model, Task};

fn demands(parts: &[&Part]) -> BTreeMap<String, (String, Vec<usize>)> {
    parts
        .iter()
        .flat_map(|part| part.demands())
        .map(|demand| (demand.name, (format!("{:?}", demand.dtype), demand.shape)))
        .collect()
}

fn transformer_parts(Model { transformer, .. }: &Model) -> [&Part; 3] {
    [&transformer.refiner.part, &transformer.modulator.part, &transformer.denoiser.part]
}

fn read(layout: Layout, task: Task) -> Model {
    Model::read(folders::find(&released(""), task, Some(layout)).unwrap(), task).unwrap()
}

#[test]
#[ignore = "needs ../shared"]
fn the_transformer_demands_exactly_its_manifest() {
    for (layout, file) in [(Layout::Diffusers, "dit.diffusers.json"), (Layout::Original, "dit.original.json")] {
        let mut expected = manifest(file);
        // The rotary frequencies follow from the config.
        assert_eq!(expected.remove("rope.inv_freq").is_some(), layout == Layout::Original);
        for task in [Task::Text, Task::References] {
            let model = read(layout, task);
            assert_eq!((demands(&transformer_parts(&model)), model.shifts), (expected.clone(), [12.0, 3.0]));
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_built_in_shape_is_the_released_one() {
    let all = |model: &Model| {
        let Model { prompt, video_vae, audio_vae, .. } = model;
        let others = [prompt.vision.part(), prompt.language.part(), video_vae.encoder.part(), video_vae.decoder.part()];
        let parts =
            [&transformer_parts(model)[..], &others, &[audio_vae.encoder.part(), audio_vae.decoder.part()]].concat();
        (
            parts.iter().map(|part| demands(&[part])).collect::<Vec<_>>(),
            format!("{:?} {:?}", model.transformer.sizes, model.geometry),
        )
    };
    assert!(all(&model(Task::Text, None).unwrap()) == all(&read(Layout::Diffusers, Task::Text)));
}
