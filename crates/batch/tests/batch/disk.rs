//! Snapshots that outlive the process.

use std::fs;
use std::path::PathBuf;

use dipper_batch::{Batch, Error};
use dipper_stream::Precision;

use crate::rig::{MODELS, Rig, question, text, work_until};

fn on_disk(name: &str) -> Rig {
    Rig::new(name).with(|rig| rig.disk = Some(1 << 30))
}

fn files(rig: &Rig) -> Vec<PathBuf> {
    let all = fs::read_dir(rig.home.path().join("snapshots/v1")).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| !path.ends_with("lock")).collect()
}

fn bytes(rig: &Rig) -> u64 {
    files(rig).iter().map(|file| file.metadata().unwrap().len()).sum()
}

#[test]
fn a_damaged_file_is_passed_over_with_a_note_and_written_again() {
    let damages: [fn(&mut Vec<u8>); 6] = [
        |bytes| bytes.clear(),
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.push(0),
        |bytes| bytes[15] = b'2',
        |bytes| bytes[95] ^= 1,
        |bytes| *bytes.iter_mut().nth_back(100).unwrap() ^= 1,
    ];
    let (rig, asked) = (on_disk("k3"), question(&text(260, 1), 1).ending_messages_at(&[200]));
    let expected = rig.batch(|batch| asked.ask(batch)).answer;
    for (round, damage) in damages.iter().enumerate() {
        // Each file in turn, since each leaves another match.
        let mut all = files(&rig);
        all.sort_by_key(|file| file.metadata().unwrap().len());
        let before = all.len();
        let mut noticed = 0;
        for file in all.iter().skip(round % 2).step_by(2) {
            let (original, mut damaged) = (fs::read(file).unwrap(), fs::read(file).unwrap());
            damage(&mut damaged);
            fs::write(file, &damaged).unwrap();
            let heard = rig.batch(|batch| asked.ask(batch));
            assert_eq!(heard.answer, expected);
            let notes = rig.take_notes();
            assert!(notes.iter().all(|note| note.contains("passing over") && note.contains(file.to_str().unwrap())));
            assert!(notes.len() == 1 || heard.outcome().cached == 259, "damage {round}: {notes:?}");
            assert!(notes.is_empty() || fs::read(file).ok() != Some(damaged));
            noticed += notes.len();
            fs::write(file, original).unwrap();
        }
        assert!(noticed > 0 && files(&rig).len() >= before, "damage {round}");
    }
}

#[test]
fn another_precision_config_or_set_of_weights_uses_none_of_them() {
    let (rig, asked) = (on_disk("granite"), question(&text(40, 1), 1));
    let copy = rig.home.path().join("model");
    fs::create_dir(&copy).unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::write(copy.join(name), fs::read(rig.folder.join(name)).unwrap()).unwrap();
    }
    let rig = rig.with(|rig| rig.folder = copy.clone());
    let cached = |rig: &Rig| rig.batch(|batch| asked.ask(batch)).outcome().cached;
    assert_eq!(
        [cached(&rig), cached(&rig.clone().with(|rig| rig.precision = Precision::Int8)), cached(&rig)],
        [0, 0, 39]
    );

    let config = fs::read_to_string(copy.join("config.json")).unwrap();
    fs::write(copy.join("config.json"), config.replace("5000.0", "6000.0")).unwrap();
    assert_eq!([cached(&rig), cached(&rig)], [0, 39]);
    let weights = fs::File::options().write(true).open(copy.join("model.safetensors")).unwrap();
    weights.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(cached(&rig), 0);
    assert_eq!(rig.take_notes(), [""; 0]);
}

#[test]
fn the_folder_stays_within_its_bound_and_keeps_what_was_used_last() {
    for name in MODELS {
        let conversations = [1, 2, 3].map(|seed| question(&text(270, seed), 1));
        let rig = on_disk(name);
        rig.clone().with(|rig| rig.precision = Precision::Native).batch(|batch| conversations[0].ask(batch));
        let bound = bytes(&rig) * 41 / 20;
        let rig = rig.with(|rig| rig.disk = Some(bound));
        let cached = [0, 1, 0, 2, 0, 1].map(|index| {
            let heard = rig.batch(|batch| conversations[index].ask(batch));
            assert!(bytes(&rig) <= bound);
            heard.outcome().cached
        });
        assert_eq!(cached, [0, 0, 269, 0, 269, 0], "{name}");
        rig.clone().with(|rig| rig.disk = Some(bound / 3)).batch(|_| ());
        assert!(bytes(&rig) <= bound / 3);
    }
}

#[test]
fn a_snapshot_larger_than_its_memory_passes_through_it() {
    for name in MODELS {
        let size = Rig::new(name).load().architecture().state_size();
        let bound = 4 * (2 * size.fixed + 300 * size.position) as u64;
        on_disk(name).with(|rig| rig.request.snapshots = bound..=bound).batch(|batch| {
            let asked = question(&text(690, 1), 2);
            let [first, second] = [(); 2].map(|()| asked.ask(batch));
            assert_eq!((second.outcome().cached, second.answer), (689, first.answer), "{name}");
        });
    }
}

#[test]
fn a_stop_within_a_chunk_keeps_the_chunks_before() {
    for name in MODELS {
        let (rig, asked) = (on_disk(name).with(|rig| rig.request.chunk = Some(50)), question(&text(200, 1), 2));
        let (_ticket, ear) = rig.batch(|batch| {
            let (ticket, ear) = asked.send(batch);
            work_until(batch, |_| ear.heard().progress.last().is_some_and(|progress| progress.done > 150));
            (ticket, ear)
        });
        assert_eq!(ear.heard().ends, [Err(Error::Stopped)]);
        assert_eq!(files(&rig).len(), if name == "k3" { 2 } else { 1 }, "what a later chunk outgrows is removed");
        let heard = rig.batch(|batch| asked.ask(batch));
        assert_eq!((heard.outcome().cached, heard.answer), (150, asked.expected(&mut rig.load())));
    }
}

#[test]
fn the_folder_is_private_and_has_one_user() {
    let rig = on_disk("granite");
    let folder = rig.home.path().join("snapshots/v1");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("temporary-left-by-a-crash"), "half").unwrap();
    rig.batch(|batch| {
        question(&text(9, 1), 1).ask(batch);
        let refusal = Batch::new(&mut rig.load(), &rig.options()).err().unwrap().to_string();
        assert!(refusal.contains("another Dipper") && refusal.contains("--snapshot-dir"), "{refusal}");
    });
    assert_eq!(files(&rig).len(), 1);
    #[cfg(unix)]
    for path in files(&rig).into_iter().chain([folder]) {
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0, "{path:?}");
    }
}

#[test]
fn a_folder_that_cannot_be_written_costs_one_note_and_no_answer() {
    let rig = on_disk("k3");
    rig.batch(|batch| {
        fs::remove_dir_all(rig.home.path().join("snapshots")).unwrap();
        let cached = [(); 2].map(|()| question(&text(9, 1), 2).ask(batch).outcome().cached);
        assert_eq!(cached, [0, 8]);
    });
    assert!(matches!(&rig.take_notes()[..], [note] if note.contains("cannot write a snapshot")));
}
