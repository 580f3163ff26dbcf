//! Experts on their way from RAM to a card, and the CPU's share of them.

use dipper_stream::Precision;
use dipper_stream::plan::{BULK_PROMPT, Footprint, Home};
use dipper_text::{Input, Logits, Model};

use crate::rig::{Hardware, Rig, fixture, greedy, prompt};
use crate::streaming::counts;

fn stand_in(name: &str) -> Rig {
    Rig::new(fixture(name)).with(|rig| rig.hardware = Hardware::StandInGpu)
}

/// Every expert in RAM, and none cached on the GPU.
pub fn in_ram(rig: Rig) -> Rig {
    rig.with(|rig| (rig.is_pooled, rig.request.expert_cache) = (true, Some(0.0)))
}

/// The logits of a long prompt, of a short one, and of steps that two sequences take together.
fn exercise(model: &mut Model) -> Vec<f32> {
    let mut logits = Vec::new();
    for length in [70, 5] {
        let answer = greedy(model, &prompt(length, 1), 4).unwrap();
        logits.extend([answer.prompt_logits, answer.logits].concat());
    }
    let [mut first, mut second] = [(); 2].map(|()| model.open().unwrap());
    for ids in prompt(9, 2).chunks(3) {
        let inputs =
            &mut [Input { sequence: &mut first, ids: &ids[..1] }, Input { sequence: &mut second, ids: &ids[1..] }];
        logits.extend(model.decode(inputs).unwrap());
    }
    [first, second].into_iter().for_each(|sequence| model.close(sequence));
    logits
}

/// Compares a GPU under seeded random shares, slots, caches and budgets with the CPU alone, bit for bit.
pub fn check_splits(rig: &Rig, rounds: u64) {
    let (mut by_cpu, mut sent_ahead) = (0, 0);
    for seed in 0..rounds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = rig.clone().with(|rig| (rig.is_pooled, rig.request.sequences) = (seed % 2 == 0, 2));
        // A pool gives other random weights where it streams.
        rig.request.expert_cache = rig.is_pooled.then_some(0.0);
        let expected = exercise(&mut rig.clone().with(|rig| rig.hardware = Hardware::Cpu).load().unwrap());
        rig.threads = random.usize(1..=3);
        rig.request.expert_cache = random.choice([0.0, 0.2, 0.4, 0.7]);
        rig.request.gpu_layers = random.choice([None, None, Some(2), Some(3)]).unwrap();
        rig.cpu_share = (seed % 3 > 0).then(|| random.f64() * 1.2).map(|share| share.min(1.0));
        rig.most_transit_slots = if random.bool() { random.usize(1..12) } else { usize::MAX };
        let mut model = rig.load().unwrap();
        let plan = model.residence().plan().clone();
        assert!(exercise(&mut model) == expected, "seed {seed}: {plan:?}");
        assert!(model.devices().gpu.as_mut().unwrap().counters().peak_bytes_held <= plan.gpu.total(), "seed {seed}");
        (by_cpu, sent_ahead) = (by_cpu + counts(&model).computed_by_cpu, sent_ahead + counts(&model).sent_ahead);
    }
    assert!(by_cpu > 0 && sent_ahead > 0);
}

#[test]
fn exact_logits_do_not_depend_on_the_cpus_share_or_on_what_is_sent_ahead() {
    ["k3", "kimi-linear", "granite"].into_iter().for_each(|name| check_splits(&stand_in(name), 16));
}

#[test]
fn a_fixed_share_is_kept_and_runs_in_one_operation_a_layer() {
    for share in [0.0, 0.5, 1.0] {
        let rig = in_ram(stand_in("granite")).with(|rig| (rig.cpu_share, rig.options.prefetch) = (Some(share), false));
        let mut model = rig.load().unwrap();
        greedy(&mut model, &[1], 3).unwrap();
        let (counts, layers) = (counts(&model), 3 * model.architecture().layer_count() as u64);
        assert_eq!(counts.computed_by_cpu, layers * (share * (counts.requests / layers) as f64).round() as u64);
        assert_eq!(counts.copied_bytes == 0, share == 1.0);
        assert_eq!(model.devices().cpu.counters().launches, if share > 0.0 { layers } else { 0 });
    }
}

#[test]
fn in_exact_precision_the_cpu_helps_only_a_gpu_that_has_its_bits() {
    for (precision, is_exact, helps) in
        [(Precision::Exact, true, true), (Precision::Exact, false, false), (Precision::Native, false, true)]
    {
        let rig = in_ram(stand_in("k3")).with(|rig| (rig.precision, rig.stand_in_is_exact) = (precision, is_exact));
        let mut model = rig.load().unwrap();
        assert_eq!(model.set_cpu_share(Some(1.0)), helps);
        greedy(&mut model, &[1], 2).unwrap();
        assert_eq!(counts(&model).computed_by_cpu > 0, helps, "{precision:?}, {is_exact}");
    }
}

#[test]
fn a_long_prompt_sends_every_expert_ahead_and_only_once() {
    for gpu_layers in [None, Some(0)] {
        let rig = in_ram(stand_in("k3")).with(|rig| (rig.cpu_share, rig.request.gpu_layers) = (Some(1.0), gpu_layers));
        let (architecture, library, _) = rig.plan().unwrap();
        let footprint = Footprint::new(&library, rig.precision, architecture.activations(), true).unwrap();
        let experts: u64 = (0..architecture.units.len()).map(|unit| footprint.expert_bytes(unit)).sum();
        let mut model = rig.load().unwrap();
        let mut sequence = model.open().unwrap();
        model.prefill(&mut sequence, &prompt(600, 1), Logits::Last, None).unwrap();
        let counts = counts(&model);
        assert_eq!((counts.sent_ahead, counts.computed_by_cpu), (counts.requests, 0));
        assert!(counts.copied_bytes > experts / 2 && counts.copied_bytes <= experts, "{counts:?}");
    }
}

#[test]
fn a_layer_visits_while_the_one_before_runs_if_there_is_room() {
    let rig = stand_in("k3").with(|rig| (rig.request.gpu_layers, rig.request.expert_cache) = (Some(0), Some(0.0)));
    let rig =
        rig.with(|rig| (rig.request.context, rig.request.longest_prompt, rig.request.chunk) = (48..=48, 48, Some(48)));
    let least = match rig.clone().with(|rig| rig.gpu_memory = 1).plan() {
        Err(dipper_text::Error::Weights(dipper_stream::Error::Budget { least, .. })) => least.0,
        _ => panic!("one byte is no budget"),
    };
    for (memory, home) in [(rig.memory, Home::Host), (crate::streaming::least_memory(&rig), Home::Disk)] {
        let [(tight, many), (ample, few)] = [least, rig.gpu_memory].map(|gpu_memory| {
            let mut model = rig.clone().with(|rig| (rig.memory, rig.gpu_memory) = (memory, gpu_memory)).load().unwrap();
            assert!(model.residence().plan().homes[..model.architecture().layer_count()].contains(&home));
            let answer = greedy(&mut model, &prompt(BULK_PROMPT, 1), 2).unwrap();
            let planned = model.residence().plan().gpu.total();
            let counters = model.devices().gpu.as_mut().unwrap().counters().take();
            assert!(counters.peak_bytes_held <= planned);
            (answer, counters.waits)
        });
        assert!(tight == ample);
        assert!(few == 1 && many > 2, "{home:?}: {few} and {many} waits for the device");
    }
}
