//! The scheduler, from other threads.

use std::ops::ControlFlow;
use std::sync::mpsc;

use dipper_batch::{Error, Event, Job, Scheduler};

use crate::rig::{Ear, Question, Rig, question, text};

fn start(rig: &Rig) -> Scheduler {
    let loaded = rig.clone();
    Scheduler::start(rig.options(), move || Ok::<_, Error>(loaded.load())).unwrap()
}

fn ask(scheduler: &Scheduler, asked: &Question) -> Ear {
    let ((Job { mut listener, .. }, ear), (sender, ended)) = (asked.job(), mpsc::channel::<()>());
    // The channel closes when the job's listener is dropped.
    let listener = Box::new(move |event: Event| {
        let _ = &sender;
        listener(event)
    });
    let _ticket = scheduler.submit(Job { listener, ..asked.job().0 }).unwrap();
    ended.recv().unwrap_err();
    ear
}

#[test]
fn callers_on_many_threads_get_their_own_answers() {
    let rig = Rig::new("k3");
    let scheduler = &start(&rig);
    std::thread::scope(|scope| {
        let callers = [1, 2, 3, 4, 5, 6].map(|seed| {
            let asked = question(&text(10 * seed, seed as u64), 8);
            scope.spawn(move || (ask(scheduler, &asked), asked))
        });
        let mut model = rig.load();
        for (ear, asked) in callers.map(|caller| caller.join().unwrap()) {
            assert_eq!(ear.heard().answer, asked.expected(&mut model));
        }
    });
    let statistics = scheduler.statistics();
    assert_eq!((statistics.generated_tokens, statistics.running, statistics.waiting), (48, 0, 0));
}

#[test]
fn a_stop_fails_every_job_and_keeps_the_use_of_experts() {
    let rig = Rig::new("k3").with(|rig| (rig.request.sequences, rig.request.expert_cache) = (1, Some(0.2)));
    let (scheduler, (sender, tokens)) = (start(&rig), mpsc::sync_channel(0));
    // The first job cannot end, since its listener waits for the test at every token.
    let listener = Box::new(move |event: Event| {
        let _ = matches!(event, Event::Token { .. }).then(|| sender.send(()));
        ControlFlow::Continue(())
    });
    let _running = scheduler.submit(Job { listener, ..question(&text(5, 1), 600).job().0 }).unwrap();
    let (job, waiting) = question(&text(5, 2), 1).job();
    let _waiting = scheduler.submit(job).unwrap();
    tokens.recv().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| scheduler.stop());
        while scheduler.is_running() {
            std::thread::yield_now();
        }
        drop(tokens);
    });
    assert_eq!(waiting.heard().ends, [Err(Error::Stopped)]);
    assert_eq!(scheduler.submit(question(&[1], 1).job().0).unwrap_err(), Error::Stopped);
    let mut entries = std::fs::read_dir(rig.home.path().join("cache/v1")).unwrap();
    assert!(entries.next().unwrap().unwrap().path().join("usage.safetensors").exists());
}

#[test]
fn a_failure_to_load_reaches_the_caller() {
    let failure = Error::Failed("no such model".into());
    let load = {
        let failure = failure.clone();
        move || Err::<dipper_text::Model, _>(failure)
    };
    assert_eq!(Scheduler::start(Default::default(), load).err(), Some(failure));
}
