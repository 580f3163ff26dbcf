//! The released models, as far as their configs and manifests go.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};

use dipper_checkpoint::{Checkpoint, Config};
use dipper_ops::{Format, Matrix};
use dipper_text::families::{self, released};
use serde_json::{Map, Value, json};

use crate::rig::{Rig, fixture, greedy, prompt, shared};

fn released_config() -> Config {
    Config::read(shared("kimi-k3/released/config.json")).unwrap()
}

#[test]
#[ignore = "needs ../shared"]
fn the_demands_are_exactly_the_manifests_text_tensors() {
    let manifest = Config::read(shared("kimi-k3/released/tensor-manifest.json")).unwrap();
    let mut expected = BTreeSet::new();
    for entry in manifest.get::<Vec<Value>>("tensors").unwrap() {
        let pattern = entry["pattern"].as_str().unwrap();
        let layers: Vec<usize> = match entry["layers"].as_str() {
            None | Some("all") => (0..93).collect(),
            Some(kind) => serde_json::from_value(manifest.json()["layers"][kind].clone()).unwrap(),
        };
        for layer in layers.into_iter().filter(|_| pattern.starts_with("language_model.")) {
            for expert in 0..if pattern.contains("{e}") { 896 } else { 1 } {
                let name = pattern.replace("{l}", &layer.to_string()).replace("{e}", &expert.to_string());
                expected.insert(format!("{name} {} {}", entry["dtype"].as_str().unwrap(), entry["shape"]));
            }
        }
    }
    let architecture = families::read(&released_config()).unwrap();
    let demands = architecture.units.iter().flat_map(|unit| unit.demands());
    let demands: BTreeSet<_> =
        demands.map(|demand| format!("{} {:?} {}", demand.name, demand.dtype, json!(demand.shape))).collect();
    assert_eq!(demands.symmetric_difference(&expected).take(5).collect::<Vec<_>>(), Vec::<&String>::new());
    assert_eq!(demands.len(), 497_220 - 168, "all but the vision tower and its projector");
}

#[test]
#[ignore = "needs ../shared"]
fn the_built_in_shape_is_the_released_one() {
    let built_in = released::config("Kimi-K3", Default::default()).unwrap().unwrap();
    let [built_in, released] =
        [built_in, released_config()].map(|config| format!("{:?}", families::read(&config).unwrap()));
    assert!(built_in == released);
}

#[test]
fn built_in_shapes_have_the_published_numbers_of_parameters() {
    for (name, expected) in [
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
        ("qwen3-235b-a22b", 235_093_634_560),
        ("olmoe", 6_919_161_856),
        ("kimi-linear", 49_122_681_728),
        // GLM's prediction layer is left out.
        ("glm-5", 753_864_139_008 - 9_952_920_576),
        ("zai-org/GLM-5.2", 753_329_940_480 - 9_952_920_576),
    ] {
        let architecture = families::read(&released::config(name, Default::default()).unwrap().unwrap()).unwrap();
        let tensors = architecture.units.iter().flat_map(|unit| unit.demands());
        let sizes: BTreeMap<_, usize> = tensors.map(|tensor| (tensor.name, tensor.shape.iter().product())).collect();
        // Kimi-Linear, unlike K3, does not pad `A_log`.
        let vectors = architecture.units.iter().flat_map(|unit| &unit.vectors);
        let padding: usize = vectors.map(|vector| sizes[&vector.tensor.name] - vector.size()).sum();
        assert_eq!(sizes.values().sum::<usize>() - padding, expected, "{name}");
    }
}

#[test]
fn every_short_name_has_a_shape_that_can_be_cut_down() {
    for name in released::NAMES.replace(" or ", ", ").split(", ") {
        let slice = released::Slice { layers: Some(4), experts: Some(2), vocabulary: Some(9) };
        let architecture = families::read(&released::config(name, slice).unwrap().unwrap()).unwrap();
        assert_eq!(
            (architecture.layer_count(), architecture.units[3].expert_count(), architecture.vocabulary),
            (4, 2, 9)
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn real_mxfp4_rows_decode_to_their_published_values() {
    let samples = Checkpoint::open_named(shared("kimi-k3/released"), "weight-samples").unwrap();
    let bytes = |suffix: &str| {
        samples
            .map(samples.tensor(samples.names().find(|name| name.ends_with(suffix)).unwrap()).unwrap().extent)
            .unwrap()
    };
    let matrix = Matrix::new(Format::Mxfp4, 4, 3584, bytes("packed"), bytes("scale")).unwrap();
    let mut values = vec![0.0; 4 * 3584];
    values.chunks_mut(3584).enumerate().for_each(|(row, values)| matrix.decode_row(row, values));
    assert!(values == bytemuck::pod_collect_to_vec::<u8, f32>(&bytes("decoded")));
}

/// The K3 fixture with 260 more experts in front of each layer's own, which no router chooses, behind a hole of 5 GiB.
#[test]
fn experts_beyond_255_and_offsets_beyond_4_gib_work() {
    const EXTRA: usize = 260;
    let (source, copy) =
        (Checkpoint::open(fixture("k3")).unwrap(), tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let mut tensors = BTreeMap::new();
    for name in source.names() {
        let tensor = source.tensor(name).unwrap();
        let (mut shape, mut bytes) = (tensor.shape, source.map(tensor.extent).unwrap().to_vec());
        let mut names = vec![name.to_owned()];
        if let Some((layer, (expert, rest))) =
            name.split_once(".experts.").map(|(layer, rest)| (layer, rest.split_once('.').unwrap()))
        {
            let expert: usize = expert.parse().unwrap();
            names = (if expert == 0 { 0 } else { EXTRA + expert }..=EXTRA + expert)
                .map(|id| format!("{layer}.experts.{id}.{rest}"))
                .collect();
        } else if name.contains("moe.gate.") {
            let row =
                if name.ends_with("bias") { (-9.0f32).to_le_bytes().to_vec() } else { vec![0; bytes.len() / shape[0]] };
            (bytes, shape[0]) = ([row.repeat(EXTRA), bytes].concat(), shape[0] + EXTRA);
        }
        tensors.extend(names.into_iter().map(|name| (name, (tensor.dtype, shape.clone(), bytes.clone()))));
    }
    let hole = 5u64 << 30;
    let (mut header, mut end) = (Map::new(), hole);
    header.insert("hole".into(), json!({ "dtype": "U8", "shape": [hole], "data_offsets": [0, hole] }));
    for (name, (dtype, shape, bytes)) in &tensors {
        header.insert(
            name.clone(),
            json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes.len() as u64] }),
        );
        end += bytes.len() as u64;
    }
    let header = Value::Object(header).to_string();
    let mut file = File::create(copy.path().join("model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.seek(SeekFrom::Current(hole as i64)).unwrap();
    tensors.values().for_each(|(_, _, bytes)| file.write_all(bytes).unwrap());
    let mut config = Config::read(fixture("k3").join("config.json")).unwrap().json().clone();
    config["text_config"]["num_experts"] = json!(config["text_config"]["num_experts"].as_u64().unwrap() + EXTRA as u64);
    std::fs::write(copy.path().join("config.json"), config.to_string()).unwrap();

    let run = |rig: Rig| greedy(&mut rig.load().unwrap(), &prompt(12, 1), 4).unwrap();
    let expected = run(Rig::new(fixture("k3")));
    for expert_cache in [None, Some(0.01)] {
        assert!(run(Rig::new(copy.path()).with(|rig| rig.request.expert_cache = expert_cache)) == expected);
    }
}
