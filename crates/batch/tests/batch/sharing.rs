//! Jobs share steps, slots and positions.

use std::ops::ControlFlow;

use dipper_batch::{Ending, Error, Event, Job};

use crate::rig::{MODELS, Rig, ask_all, finish, question, text, work_until};

#[test]
fn concurrent_answers_share_each_step_and_each_read_of_an_expert() {
    let questions = [1, 2, 3, 4].map(|seed| question(&text(40, seed), 10));
    let [one_by_one, together] = [1, 4].map(|slots| {
        Rig::new("k3").with(|rig| (rig.request.sequences, rig.request.expert_cache) = (slots, Some(0.0))).batch(
            |batch| {
                let answers: Vec<_> = ask_all(&questions, batch).into_iter().map(|heard| heard.answer).collect();
                (batch.statistics(), answers)
            },
        )
    });
    assert_eq!((one_by_one.0.steps, together.0.steps), (40, 10));
    assert!(together.0.expert_requests < one_by_one.0.expert_requests * 2 / 3, "{together:?}");
    assert_eq!(together.1, one_by_one.1);
}

#[test]
fn answers_go_on_within_a_chunk_that_stays_whole() {
    Rig::new("k3").batch(|batch| {
        let (_first, talker) = question(&text(3, 1), 300).send(batch);
        work_until(batch, |_| talker.heard().answer.ids.len() == 2);
        let (_second, reader) = question(&text(500, 2), 1).send(batch);
        work_until(batch, |_| !reader.heard().progress.is_empty());
        let (_third, newcomer) = question(&text(3, 3), 1).send(batch);
        work_until(batch, |_| !reader.heard().ends.is_empty());
        let done: Vec<usize> = reader.heard().progress.iter().map(|progress| progress.done).collect();
        assert_eq!(done, [100, 200, 300, 400, 500], "one chunk through five layers");
        assert!(reader.heard().progress[4].left.is_zero() && !reader.heard().progress[0].left.is_zero());
        assert!(talker.heard().answer.ids.len() > 2 && newcomer.heard().ends.len() == 1);
    });
}

#[test]
fn a_shorter_prompt_joins_the_next_chunk_of_a_long_one() {
    Rig::new("granite").with(|rig| rig.request.chunk = Some(100)).batch(|batch| {
        let [(_first, long), (_second, short)] =
            [(600, 1), (40, 2)].map(|(length, seed)| question(&text(length, seed), 1).send(batch));
        work_until(batch, |_| !short.heard().ends.is_empty());
        assert_eq!((batch.statistics().steps, long.heard().progress.last().unwrap().done), (1, 60));
    });
}

#[test]
fn what_cannot_be_served_is_refused_at_once() {
    Rig::new("granite").with(|rig| (rig.request.sequences, rig.queue) = (1, 2)).batch(|batch| {
        let mut refusal = |prompt: &[u32]| batch.submit(question(prompt, 1).job().0).unwrap_err();
        assert_eq!(refusal(&text(701, 1)), Error::TooLong { tokens: 701, context: 700 });
        assert!(matches!(refusal(&[]), Error::Prompt(_)));
        assert!(refusal(&[1, 275]).to_string().contains("token id 275"));

        let mut sent: Vec<_> = (0..3).map(|seed| question(&text(3, seed), 5).send(batch)).collect();
        assert_eq!(batch.submit(question(&[1], 1).job().0).unwrap_err(), Error::Full { waiting: 2 });
        batch.turn();
        assert_eq!(sent.iter().map(|(_, ear)| ear.heard().queued).collect::<Vec<_>>(), [None, Some(0), Some(1)]);
        assert_eq!((batch.statistics().running, batch.statistics().waiting), (1, 2));
        // An abandoned copy gives up its place without waiting for its turn.
        let (_, abandoned) = sent.remove(1);
        batch.turn();
        assert_eq!(abandoned.heard().outcome().ending, Ending::Cancelled);
        assert_eq!(question(&[1], 1).ask(batch).outcome().ending, Ending::Length);
    });
}

#[test]
fn answers_that_outgrow_the_positions_take_turns_and_stay_the_same() {
    for (name, snapshots) in [("k3", u64::MAX), ("granite", u64::MAX), ("granite", 0)] {
        let rig = Rig::new(name).with(|rig| (rig.request.context, rig.most_positions) = (540..=540, 540));
        rig.with(|rig| rig.request.snapshots = 0..=snapshots).batch(|batch| {
            let questions = [1, 2].map(|seed| question(&text(4, seed), 290));
            let sent = questions.each_ref().map(|question| question.send(batch));
            work_until(batch, |batch| batch.statistics().running == 2);
            work_until(batch, |batch| batch.statistics().waiting == 1);
            finish(batch);
            for (question, (_, ear)) in questions.iter().zip(sent) {
                assert_eq!(ear.heard().answer, question.expected(batch.model().unwrap()), "{name}");
            }
            assert_eq!(batch.statistics().computed_tokens, if snapshots == 0 { 12 } else { 8 });
        });
    }
}

#[test]
fn every_ending_has_its_counts() {
    for name in MODELS {
        Rig::new(name).with(|rig| rig.request.context = 12..=12).batch(|batch| {
            let ids = question(&text(5, 1), usize::MAX).ask(batch).answer.ids;
            let mut end = |length, tokens, change: &dyn Fn(&mut Job)| {
                let (mut job, ear) = question(&text(length, 1), tokens).job();
                change(&mut job);
                let _ticket = batch.submit(job).unwrap();
                finish(batch);
                let heard = ear.heard();
                assert_eq!(heard.outcome().cached + heard.outcome().computed, length);
                (heard.outcome().ending, heard.outcome().generated, heard.answer.ids.len())
            };
            assert_eq!(end(5, usize::MAX, &|_| ()), (Ending::Context, 8, 8));
            assert_eq!(end(12, 9, &|_| ()), (Ending::Context, 1, 1));
            assert_eq!(end(5, 0, &|_| ()), (Ending::Length, 0, 0));
            assert_eq!(end(5, 9, &|job| job.end_ids = vec![ids[0]]), (Ending::EndToken(ids[0]), 1, 0));
            let stop_at_once = |job: &mut Job| {
                let mut inner = std::mem::replace(&mut job.listener, Box::new(|_| ControlFlow::Continue(())));
                job.listener = Box::new(move |event: Event| {
                    inner(event)?;
                    ControlFlow::Break(())
                });
            };
            assert_eq!(end(5, 9, &stop_at_once), (Ending::Stop, 1, 1));
        });
    }
}
