//! Seeded mixes of jobs and cancellations, under small plans.

use dipper_batch::{Batch, Ending, Error};
use fastrand::Rng;

use crate::rig::{Hardware, MODELS, Rig, finish, question, text};

fn random_rig(random: &mut Rng) -> Rig {
    Rig::new(MODELS[random.usize(..2)]).with(|rig| {
        let bytes = [0, 90_000, 300_000, 3_000_000][random.usize(..4)];
        (rig.request.context, rig.most_positions, rig.request.snapshots) =
            (330..=330, random.usize(330..900), bytes..=bytes);
        (rig.request.sequences, rig.queue, rig.request.chunk) =
            (random.usize(1..6), random.usize(..5), Some(random.usize(8..200)));
        rig.request.expert_cache = (random.u8(..3) == 0).then_some(0.3);
        rig.disk = random.bool().then(|| random.u64(100_000..2_000_000));
        if random.u8(..3) == 0 {
            (rig.hardware, rig.request.gpu_layers) = (Hardware::StandIn(Default::default()), Some(random.usize(..6)));
        }
    })
}

/// What the devices hold.
fn held(batch: &mut Batch) -> u64 {
    let devices = batch.model().unwrap().devices();
    devices.cpu.counters().bytes_held + devices.gpu.as_mut().map_or(0, |gpu| gpu.counters().bytes_held)
}

fn mix(seed: u64, jobs: usize) {
    let random = &mut Rng::with_seed(seed);
    let (rig, mut sent, mut tickets) = (random_rig(random), Vec::new(), Vec::new());
    rig.batch(|batch| {
        let (plan, weights) = (batch.model().unwrap().residence().plan().clone(), held(batch));
        let allowed: u64 = [plan.host, plan.gpu].iter().map(|usage| usage.state + usage.scratch + usage.buffers).sum();
        let allowed = weights + allowed + plan.expert_slots.map_or(0, |_| plan.gpu.experts);
        while sent.len() < jobs {
            // Few openings, so that prompts share their starts and part anywhere.
            let shared = if random.u8(..4) == 0 { random.usize(250..300) } else { random.usize(..60) };
            let prompt = [text(shared, random.u64(..2)), text(random.usize(1..20), random.u64(..3))].concat();
            let asked = question(&prompt, random.usize(..12)).ending_messages_at(&[random.usize(..70), shared]);
            let (job, ear) = asked.job();
            match batch.submit(job) {
                Ok(ticket) => {
                    sent.push((asked, ear));
                    tickets.push(ticket);
                }
                Err(error) => assert_eq!(error, Error::Full { waiting: rig.queue }),
            }
            for _ in 0..random.usize(..12) {
                batch.turn();
                let now = batch.statistics();
                assert!(now.running <= plan.sequences && now.positions <= plan.positions, "seed {seed}: {now:?}");
                assert!(now.snapshot_bytes <= plan.host.snapshots, "seed {seed}: {now:?}");
                assert!(
                    now.snapshot_disk_bytes <= rig.disk.unwrap_or(0) && held(batch) <= allowed,
                    "seed {seed}: {now:?}"
                );
                if random.u8(..16) == 0 {
                    tickets.pop();
                }
            }
        }
        finish(batch);
        let now = batch.statistics();
        assert_eq!((now.running, now.waiting, now.positions), (0, 0, 0));
        for (asked, ear) in &sent {
            let heard = ear.heard();
            assert!(
                heard.outcome().ending == Ending::Cancelled || heard.answer.ids.len() == asked.tokens,
                "seed {seed}"
            );
            let begun = question(&asked.prompt, heard.answer.ids.len());
            assert_eq!(heard.answer, begun.expected(batch.model().unwrap()), "seed {seed}");
        }
    });
}

#[test]
fn no_slot_sticks_the_plan_holds_and_every_answer_is_right() {
    (0..12).for_each(|seed| mix(seed, 20));
}

#[test]
#[ignore = "takes minutes"]
fn long_mixes() {
    (12..120).for_each(|seed| mix(seed, 50));
}
