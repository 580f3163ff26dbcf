//! No prompt is read twice.

use dipper_batch::{Ending, Reuse};

use crate::rig::{MODELS, Rig, ask_all, finish, question, text, work_until};

#[test]
fn the_second_turn_computes_only_the_new_tokens_however_short_the_first() {
    for (name, length) in MODELS.into_iter().flat_map(|name| [1, 2, 9, 255, 300].map(|length| (name, length))) {
        let (rig, first) = (Rig::new(name), question(&text(length, 1), 3));
        rig.batch(|batch| {
            let answer = first.ask(batch).answer;
            let second = question(&[first.prompt.clone(), answer.ids, text(6, 2)].concat(), 3);
            let (before, heard) = (batch.statistics().computed_tokens, second.ask(batch));
            // The answer's last token had not been read.
            assert_eq!(heard.reuse, Some(Reuse { prompt: length + 9, cached: length + 2, diverged_at: None }));
            assert_eq!((heard.outcome().computed, batch.statistics().computed_tokens - before), (7, 7));
            assert_eq!(heard.answer, second.expected(batch.model().unwrap()), "{name}, {length}");
        });
    }
}

#[test]
fn a_changed_prompt_goes_on_from_the_deepest_match_and_says_where_it_parted() {
    let original = question(&text(300, 1), 2).ending_messages_at(&[20, 90, 256, 280]);
    let changed =
        |at: usize, seed| question(&[&original.prompt[..at], &[200 + seed as u32], &text(4, seed)].concat(), 2);
    for (name, cached) in [("k3", [0, 20, 90, 256, 280, 299]), ("granite", [10, 20, 255, 270, 290, 299])] {
        Rig::new(name).batch(|batch| {
            original.ask(batch);
            for (at, cached) in [10, 20, 255, 270, 290, 299].into_iter().zip(cached).rev() {
                let heard = changed(at, 2).ask(batch);
                assert_eq!(heard.reuse, Some(Reuse { prompt: at + 5, cached, diverged_at: Some(at) }), "{name}");
                assert_eq!(heard.answer, changed(at, 2).expected(batch.model().unwrap()), "{name} at {at}");
                // Where one prompt has parted, the next is expected to.
                assert_eq!(changed(at, 3).ask(batch).outcome().cached, at, "{name}");
            }
        });
    }
}

#[test]
fn snapshots_add_no_step_and_no_read_of_an_expert() {
    let asked = question(&text(200, 1), 3).ending_messages_at(&[1, 30, 100, 101, 190]);
    let [without, with] = [0, u64::MAX].map(|bytes| {
        let rig = Rig::new("k3").with(|rig| (rig.request.snapshots, rig.request.chunk) = (0..=bytes, Some(128)));
        rig.with(|rig| rig.request.expert_cache = Some(0.0)).batch(|batch| {
            asked.ask(batch);
            let first = batch.statistics();
            let cached =
                asked.boundaries.iter().map(|at| question(&asked.prompt[..at + 1], 1).ask(batch).outcome().cached);
            (first.steps, first.expert_requests, cached.collect::<Vec<_>>())
        })
    });
    assert_eq!(without, (2 + 2, with.1, vec![0; 5]));
    assert_eq!(with, (2 + 2, without.1, asked.boundaries));
}

#[test]
fn abandoned_work_is_dropped_but_its_chunk_is_finished_and_kept() {
    for name in MODELS {
        Rig::new(name).with(|rig| rig.request.chunk = Some(100)).batch(|batch| {
            let asked = question(&text(400, 1), 50);
            // A client gives up in the second chunk's first layer, and sends the prompt again at once.
            let (ticket, abandoned) = asked.send(batch);
            work_until(batch, |_| abandoned.heard().progress.last().is_some_and(|progress| progress.done > 100));
            drop(ticket);
            let heard = asked.ask(batch);
            let outcome = abandoned.heard().outcome();
            assert_eq!((outcome.ending, outcome.computed, outcome.generated), (Ending::Cancelled, 200, 0));
            assert_eq!((heard.outcome().cached, batch.statistics().computed_tokens), (200, 400), "{name}");
            assert_eq!(heard.answer, asked.expected(batch.model().unwrap()));
        });
    }
}

#[test]
fn prompts_that_come_together_read_what_they_share_once() {
    for name in MODELS {
        Rig::new(name).batch(|batch| {
            let branch = |seed| [text(80, 0), vec![200 + seed as u32], text(3, seed)].concat();
            ask_all(&[1, 2, 3, 3].map(|seed| question(&branch(seed), 2).ending_messages_at(&[80])), batch);
            assert!(batch.statistics().computed_tokens <= 80 + 4 * 4, "{name}: {:?}", batch.statistics());
        });
    }
}

#[test]
fn what_was_used_longest_ago_makes_way_and_the_bound_holds() {
    for name in MODELS {
        let conversations = [1, 2, 3].map(|seed| question(&text(280, seed), 1));
        let one = Rig::new(name).batch(|batch| {
            conversations[0].ask(batch);
            batch.statistics().snapshot_bytes
        });
        let bound = 2 * one + one / 20;
        Rig::new(name).with(|rig| rig.request.snapshots = bound..=bound).batch(|batch| {
            let cached = [0, 1, 0, 2, 0, 1].map(|index| {
                let (_ticket, ear) = conversations[index].send(batch);
                work_until(batch, |batch| {
                    assert!(batch.statistics().snapshot_bytes <= bound);
                    batch.is_idle()
                });
                ear.heard().outcome().cached
            });
            assert_eq!(cached, [0, 0, 279, 0, 279, 0], "{name}");
        });
    }
}

#[test]
fn a_conversation_too_long_for_the_memory_keeps_its_start() {
    for name in MODELS {
        let rig = Rig::new(name).with(|rig| rig.request.chunk = Some(128));
        let size = rig.load().architecture().state_size();
        let bound = 4 * (2 * size.fixed + 330 * size.position) as u64;
        rig.with(|rig| rig.request.snapshots = bound..=bound).batch(|batch| {
            let asked = question(&text(640, 1), 2);
            let [first, second] = [(); 2].map(|()| asked.ask(batch));
            assert!((256..640).contains(&second.outcome().cached), "{name}: {:?}", second.outcome());
            assert_eq!(first.answer, second.answer);
        });
    }
}

#[test]
fn a_prompt_whose_logits_are_wanted_is_computed_whole() {
    Rig::new("k3").with(|rig| rig.request.chunk = Some(16)).batch(|batch| {
        let (asked, mut expected) = (question(&text(40, 1), 2), Vec::new());
        let answer = asked.ask(batch).answer;
        let _beside = question(&text(20, 2), 9).send(batch);
        let (job, ear) = asked.job();
        let _ticket = batch.submit(dipper_batch::Job { wants_prompt_logits: true, ..job });
        finish(batch);
        let model = batch.model().unwrap();
        let mut sequence = model.open().unwrap();
        let each = dipper_text::Logits::Each(&mut |row| expected.extend_from_slice(row));
        model.prefill(&mut sequence, &asked.prompt, each, None).unwrap();
        let heard = ear.heard();
        assert!(heard.prompt_logits == expected && heard.answer == answer && heard.outcome().cached == 0);
    });
}
