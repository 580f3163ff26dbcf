//! Where units live changes speed and memory, and never a bit of the result.

use dipper_gpu::{Gpu, Request};
use dipper_ops::{Backend, Options, Reference};
use dipper_stream::Precision::{self, Exact, Int8, Native};
use dipper_stream::plan::Home;

use crate::devices::Lagging;
use crate::rig::{AMPLE, Rig, UNITS, count, gpu_budget, host_budget, passes};

/// Whole passes, then ones that skip units, repeat them, and end early.
fn order() -> Vec<usize> {
    [&passes(2)[..], &[0, 2, 2, 5, 9, 1, 4, 8, 9, 6, 3, 4, 5, 1, 2, 9, 9, 0]].concat()
}

fn check_every_placement(rig: &Rig) {
    let expected = rig.run(&rig.plan(host_budget(AMPLE), None).unwrap(), &order(), &mut Reference::default());
    for plan in rig.plans(None) {
        assert_eq!(rig.run(&plan, &order(), &mut Reference::default()), expected, "{:?}", plan.homes);
    }
    for shared in [true, false] {
        for plan in rig.plans(Some(shared)) {
            let mut gpu = Lagging::new(shared);
            assert_eq!(rig.run(&plan, &order(), &mut gpu), expected, "{:?}", plan.homes);
            assert!(gpu.pinned.is_empty());
        }
    }
}

#[test]
fn every_placement_gives_the_same_bits() {
    let plans = Rig::new(Exact).plans(Some(false));
    assert!(plans.iter().any(|plan| [Home::Gpu, Home::Host, Home::Disk].iter().all(|home| count(plan, *home) > 1)));
    [Exact, Native, Int8].into_iter().for_each(|precision| check_every_placement(&Rig::new(precision)));
}

#[test]
fn so_it_does_with_an_adapter_whether_it_is_merged_once_or_at_each_turn() {
    let (updates, _adapter, _) = crate::recipes::low_rank("blocks.4.up.weight", [256, 2, 64], 0.1);
    for (precision, passes) in [(Native, 3), (Int8, 3), (Native, 1)] {
        let mut rig = Rig::new(precision);
        (rig.updates, rig.passes) = (Some(updates.clone()), passes);
        check_every_placement(&rig);
    }
}

#[test]
fn so_it_does_with_no_cache_with_random_weights_and_in_one_pass() {
    let mut uncached = Rig::new(Int8);
    uncached.options.keep_cache = false;
    check_every_placement(&uncached);
    assert!(dipper_stream::stored::list(&uncached.options.cache_root).is_empty());
    for (is_random, passes) in [(true, 3), (false, 1)] {
        let mut rig = Rig::new(Int8);
        (rig.is_random, rig.passes) = (is_random, passes);
        check_every_placement(&rig);
    }
}

#[test]
fn a_card_holds_what_was_planned_and_takes_its_weights_from_pinned_memory() {
    let rig = Rig::new(Native);
    for plan in rig.plans(Some(false)) {
        let mut gpu = Lagging::new(false);
        let (mut ring, tensors) = (rig.load(&plan, &mut gpu).unwrap(), Rig::activations(&mut gpu));
        let pinned: usize = gpu.pinned.iter().map(|memory| memory.len()).sum();
        assert!(pinned as u64 <= plan.host.trunk + plan.host.buffers);
        // Only the derived matrices were staged.
        let (staged, finishes) = (gpu.staged, gpu.finishes);
        assert_eq!(staged, UNITS * 4 * 64 * 64);
        let loaded = gpu.counters().take();
        passes(3).into_iter().for_each(|unit| rig.step(&mut ring, unit, tensors, &mut gpu).unwrap());
        assert_eq!((gpu.staged, gpu.finishes), (staged, finishes), "{:?}", plan.homes);
        let counters = gpu.counters();
        assert_eq!(counters.allocations, 0);
        assert_eq!(loaded.peak_bytes_held.max(counters.peak_bytes_held), plan.gpu.total() - plan.gpu.overhead);
    }
}

#[test]
fn the_host_holds_what_was_planned() {
    let rig = Rig::new(Native);
    for plan in rig.plans(None) {
        let mut cpu = Reference::default();
        rig.run(&plan, &passes(2), &mut cpu);
        // The back end counts the unit that it reads in a buffer, and not the buffers.
        let visitor = cpu.counters().peak_bytes_held - plan.host.trunk - plan.host.scratch;
        assert!(visitor <= plan.host.buffers / 2 && (visitor == 0) == (plan.disk_bytes == 0), "{plan:?}");
    }
}

#[test]
fn a_pass_moves_what_was_planned_and_the_host_stays_one_unit_ahead() {
    let mut rig = Rig::new(Exact);
    rig.passes = 1;
    for shared in [true, false] {
        let (plan, mut gpu) = (rig.plan(gpu_budget(AMPLE, AMPLE, shared), None).unwrap(), Lagging::new(shared));
        let (mut ring, tensors) = (rig.load(&plan, &mut gpu).unwrap(), Rig::activations(&mut gpu));
        let (loaded, finishes) = (ring.traffic().bytes_read, gpu.finishes);
        gpu.counters().take();
        let mut recorded = Vec::new();
        for unit in 0..UNITS {
            rig.step(&mut ring, unit, tensors, &mut gpu).unwrap();
            recorded.push(gpu.marks);
            // The work of the unit before the last is done, and nobody has waited for that of the last.
            assert!(unit < 2 || (recorded[unit - 2] < gpu.reached && gpu.reached <= recorded[unit - 1]));
        }
        assert_eq!((gpu.finishes, gpu.counters().bytes_to_device), (finishes, plan.link_bytes));
        // Each of a unit's two matrices is rounded out to pages.
        let rounding = (UNITS * 2 * 2 * 4096) as u64;
        assert!((plan.disk_bytes..plan.disk_bytes + rounding).contains(&(ring.traffic().bytes_read - loaded)));
    }
}

#[test]
fn the_next_unit_is_on_its_way_to_a_card_before_it_is_entered() {
    let rig = Rig::new(Exact);
    let (plan, mut gpu) = (rig.plan(gpu_budget(AMPLE, AMPLE, false), Some(0)).unwrap(), Lagging::new(false));
    let mut ring = rig.load(&plan, &mut gpu).unwrap();
    let mut blocks_copied = |unit| {
        gpu.counters().take();
        ring.enter(unit, &mut gpu).unwrap();
        gpu.counters().bytes_to_device as f64 / (6.0 * 64.0 * 256.0)
    };
    // The first unit is resident, and the fourth is half as large as the others.
    assert_eq!([0, 1, 2, 2].map(&mut blocks_copied), [2.0, 0.0, 0.5, 0.0]);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn every_placement_gives_the_same_bits_on_a_gpu() {
    let open = |precision: Precision, copy_weights| {
        let options = Options { arithmetic: precision.arithmetic(), ..Options::default() };
        Gpu::open(options, Request { allow_software: true, copy_weights, ..Request::default() }).unwrap()
    };
    for (precision, copy_weights) in [(Exact, true), (Native, true), (Int8, true), (Native, false)] {
        let (rig, mut gpu) = (Rig::new(precision), open(precision, copy_weights));
        let plans = rig.plans(Some(gpu.device().shares_host_memory));
        let expected = rig.run(&plans[0], &order(), &mut gpu);
        for plan in &plans[1..] {
            assert_eq!(rig.run(plan, &order(), &mut gpu), expected, "{precision:?} {:?}", plan.homes);
        }
    }
}
