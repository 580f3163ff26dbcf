//! Sparse attention: selections that layers share, and the memory that it takes.

use dipper_stream::plan::{Budget, Footprint, Request};
use dipper_stream::{Library, Plan, Precision, Source};
use dipper_text::families::{self, released};
use dipper_text::{Input, Logits, Model};

use crate::rig::{Hardware, Rig, fixture, greedy, prompt};

/// Its layers 0 and 2 select 12 positions, and 1 and 3 share them.
fn glm() -> Rig {
    Rig::new(fixture("glm"))
}

/// Gives the GPU so many layers in turn. A long prompt runs on the GPU, and what follows crosses to the CPU.
fn check_crossings(hardware: Hardware, cuts: &[usize], tolerance: f32) {
    let logits = |rig: Rig| -> Vec<f32> {
        let mut model = rig.load().unwrap();
        let answers = [14, 70].map(|length| greedy(&mut model, &prompt(length, 1), 4).unwrap());
        answers.into_iter().flat_map(|answer| [answer.prompt_logits, answer.logits]).flatten().collect()
    };
    let expected = logits(glm());
    for layers in cuts {
        let actual = logits(glm().with(|rig| (rig.hardware, rig.request.gpu_layers) = (hardware, Some(*layers))));
        assert!(
            expected.iter().zip(actual).all(|(expected, actual)| (expected - actual).abs() <= tolerance),
            "{layers} layers"
        );
    }
}

#[test]
fn a_selection_crosses_to_the_device_that_shares_it() {
    check_crossings(Hardware::StandInGpu, &[1, 2, 3, 4], 0.0);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_selection_crosses_from_a_gpu() {
    let _turn = crate::gpu::take_turn();
    check_crossings(Hardware::Gpu { shared: false }, &[3], 1e-3);
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_selection_crosses_from_cuda() {
    check_crossings(Hardware::Cuda, &[1, 2, 3, 4], 0.0);
}

#[test]
fn a_selection_outlasts_the_steps_that_run_while_its_own_is_paused() {
    let (mut model, ids) = (glm().with(|rig| rig.request.sequences = 2).load().unwrap(), prompt(90, 1));
    let expected = greedy(&mut model, &ids, 1).unwrap().prompt_logits;
    let [mut reader, mut talker] = [(); 2].map(|()| model.open().unwrap());
    model.prefill(&mut reader, &ids[..20], Logits::Last, None).unwrap();
    model.prefill(&mut talker, &prompt(40, 2), Logits::Last, None).unwrap();

    let (inputs, mut actual) = (&mut [Input { sequence: &mut reader, ids: &ids[20..] }], Vec::<f32>::new());
    let mut step = model.begin(inputs, true, true).unwrap();
    for _ in 0..4 {
        model.advance(&mut step, inputs, None).unwrap();
        model.pause(&mut step).unwrap();
        model.decode(&mut [Input { sequence: &mut talker, ids: &[3, 4, 5] }]).unwrap();
    }
    model.end(step, inputs, &mut Logits::Each(&mut |row| actual.extend(row))).unwrap();
    assert!(actual == expected[expected.len() / 90 * 20..]);
}

#[test]
fn a_chunks_scores_are_never_held_at_once() {
    let architecture = families::read(&released::config("glm-5.2", Default::default()).unwrap().unwrap()).unwrap();
    let library = Library::open(Source::Random, architecture.units.clone()).unwrap();
    let footprint = Footprint::new(&library, Precision::Native, architecture.activations(), true).unwrap();
    let [short, long] = [1 << 12, 1 << 20].map(|context| {
        let request = Request { context: context..=context, longest_prompt: 4096, chunk: Some(4096), ..glm().request };
        Plan::new(&footprint, Budget { host: 1 << 39, overhead: 0, gpu: None }, &request).unwrap().host.scratch
    });
    assert_eq!(long - short, 4 * ((1 << 20) - (1 << 12)));
}

#[test]
fn the_plan_has_all_the_scratch_that_a_step_makes() {
    let mut model = glm().with(|rig| rig.request.chunk = Some(50)).load().unwrap();
    let held = |model: &mut Model| model.devices().cpu.counters().bytes_held;
    let mut sequence = model.open().unwrap();
    let before = held(&mut model);
    model.prefill(&mut sequence, &prompt(200, 1), Logits::Last, None).unwrap();
    assert!((1..=model.residence().plan().host.scratch).contains(&(held(&mut model) - before)));
}

/// Decodes beyond the number that is selected, where each token has the same operations on one more position.
fn check_tokens(hardware: Hardware, precision: Precision) {
    let mut model = glm().with(|rig| (rig.hardware, rig.precision) = (hardware, precision)).load().unwrap();
    let mut sequence = model.open().unwrap();
    model.prefill(&mut sequence, &prompt(20, 1), Logits::Last, None).unwrap();
    for id in 0..5 {
        model.decode(&mut [Input { sequence: &mut sequence, ids: &[id] }]).unwrap();
        let token = model.devices().gpu.as_mut().unwrap().counters().take();
        // CUDA replays what it has seen before.
        if id > 0 {
            assert_eq!((token.submissions, token.waits, token.allocations), (1, 1, 0));
            assert_eq!((token.operations["index_scores"].calls, token.operations["select"].calls), (2, 2));
        }
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_token_is_one_submission_on_a_gpu() {
    let _turn = crate::gpu::take_turn();
    check_tokens(Hardware::Gpu { shared: false }, Precision::Exact);
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_token_is_one_graph_on_cuda() {
    [Precision::Exact, Precision::Native].into_iter().for_each(|precision| check_tokens(Hardware::Cuda, precision));
}
