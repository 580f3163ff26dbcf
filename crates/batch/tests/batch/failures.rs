//! One job's trouble spoils no other, and a lost device spoils none.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering;

use dipper_batch::{Batch, Engine, Error, Event, Job, Recovery};
use dipper_text::Model;

use crate::rig::{Answer, Hardware, Question, Rig, ask_all, finish, question, text};
use crate::stand_in::Fuse;

/// Hands over to its second model, if it has one.
struct Relay(Vec<Model>);

impl Engine for Relay {
    fn model(&mut self) -> &mut Model {
        &mut self.0[0]
    }

    fn recover(&mut self, error: dipper_text::Error, _: usize) -> Recovery {
        self.0.remove(0);
        if self.0.is_empty() { Recovery::Lost(error.to_string()) } else { Recovery::Replaced }
    }
}

fn crowd() -> (Rig, Fuse, Vec<Question>, Vec<Answer>) {
    let (rig, fuse) =
        (Rig::new("k3").with(|rig| (rig.request.sequences, rig.request.chunk) = (2, Some(32))), Fuse::default());
    let questions = [(3, 12), (70, 3), (5, 3)].map(|(length, tokens)| question(&text(length, length as u64), tokens));
    let mut model = rig.load();
    let expected = questions.iter().map(|question| question.expected(&mut model)).collect();
    (rig.with(|rig| rig.hardware = Hardware::StandIn(fuse.clone())), fuse, questions.into(), expected)
}

/// They reach opening a sequence, both kinds of step, pausing and taking snapshots.
fn fuse_lengths() -> impl Iterator<Item = usize> {
    [1, 4, 12].into_iter().chain((30..1500).step_by(163))
}

#[test]
fn all_jobs_go_on_when_a_device_is_replaced() {
    let (rig, fuse, questions, expected) = crowd();
    for calls in fuse_lengths() {
        let mut relay = Relay(vec![rig.load(), rig.clone().with(|rig| rig.hardware = Hardware::Cpu).load()]);
        let mut batch = Batch::new(&mut relay, &rig.options()).unwrap();
        fuse.store(calls, Ordering::Relaxed);
        let answers: Vec<_> = ask_all(&questions, &mut batch).into_iter().map(|heard| heard.answer).collect();
        assert_eq!(answers, expected, "after {calls} calls");
        assert!(batch.statistics().device == "cpu" || rig.take_notes()[0].contains("snapshot could not be taken"));
    }
}

#[test]
fn a_passing_fault_fails_only_the_jobs_that_met_it() {
    let (rig, fuse, questions, expected) = crowd();
    let rig = rig.with(|rig| (rig.request.gpu_layers, rig.request.expert_cache) = (Some(2), Some(0.2)));
    for calls in fuse_lengths() {
        rig.batch(|batch| {
            fuse.store(calls, Ordering::Relaxed);
            let heard = ask_all(&questions, batch);
            let is_failed = |index: &usize| {
                heard[*index].ends[0].as_ref().is_err_and(|error| error.to_string().contains("injected"))
            };
            assert!((0..3).filter(is_failed).count() <= 2, "no more than the slots");
            for index in (0..3).filter(|index| !is_failed(index)) {
                assert_eq!(heard[index].answer, expected[index], "after {calls} calls");
            }
            // Nothing that a failed step left behind is used.
            fuse.store(0, Ordering::Relaxed);
            let again: Vec<_> = ask_all(&questions, batch).into_iter().map(|heard| heard.answer).collect();
            assert_eq!(again, expected, "after {calls} calls");
        });
    }
}

#[test]
fn without_a_model_every_job_fails_and_no_other_is_taken() {
    let (rig, fuse, questions, _) = crowd();
    let mut relay = Relay(vec![rig.load()]);
    let mut batch = Batch::new(&mut relay, &rig.options()).unwrap();
    fuse.store(100, Ordering::Relaxed);
    for heard in ask_all(&questions, &mut batch) {
        assert!(matches!(&heard.ends[..], [Err(Error::Failed(message))] if message.contains("injected fault")));
    }
    assert_eq!(batch.submit(questions[0].job().0).unwrap_err(), Error::Stopped);
    batch.stop();
}

#[test]
fn a_listener_that_panics_ends_only_its_own_job() {
    Rig::new("granite").batch(|batch| {
        let asked = question(&text(5, 1), 20);
        let listener = Box::new(|event: Event| match event {
            Event::Token { .. } => std::panic::resume_unwind(Box::new(())),
            _ => ControlFlow::Continue(()),
        });
        let _faulty = batch.submit(Job { listener, ..asked.job().0 });
        let (_ticket, ear) = asked.send(batch);
        finish(batch);
        assert_eq!(ear.heard().answer, asked.expected(batch.model().unwrap()));
        assert_eq!(batch.statistics().generated_tokens, 21);
    });
}
