//! Tests of the schedule on drives of chosen speeds, in simulated time.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::mirror::{Mirror, Replica};
use crate::schedule::{Drive, Ending, Job, Name, OpenFile, Part, Schedule};
use crate::source::Source;
use crate::{Arena, BLOCK, Done, Priority};

/// The blocks of a K3 expert.
const PARTS: usize = 17;

/// A primary and its mirrors, each of which serves its parts in turn.
struct Simulation {
    schedule: Schedule,
    file: Arc<OpenFile>,
    /// The milliseconds that a part takes on each drive.
    costs: Vec<u64>,
    /// For each drive, when each of its parts will finish, and its request.
    running: Vec<VecDeque<(u64, u64)>>,
    start: Instant,
    milliseconds: u64,
    channel: (Sender<Done>, Receiver<Done>),
    _folder: TempDir,
}

impl Simulation {
    fn new(costs: &[u64]) -> Self {
        let (folder, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut schedule = Schedule::default();
        for drive in 0..costs.len() {
            fs::create_dir(folder.path().join(drive.to_string())).unwrap();
            File::create(folder.path().join(format!("{drive}/shard"))).unwrap().set_len(BLOCK as u64).unwrap();
            schedule.drives.push(Drive::new(drive.to_string(), None, start));
        }
        let primary = Source::open(&folder.path().join("0/shard")).unwrap();
        let replicas = (1..costs.len()).map(|drive| {
            let mirror = Mirror { folder: folder.path().join(drive.to_string()), drive, dropped: false.into() };
            Replica::open(&Arc::new(mirror), &primary).unwrap().unwrap()
        });
        let file = Arc::new(OpenFile { replicas: replicas.collect(), primary, drive: 0 });
        let (costs, running) = (costs.to_vec(), vec![VecDeque::new(); costs.len()]);
        Self { schedule, file, costs, running, start, milliseconds: 0, channel: mpsc::channel(), _folder: folder }
    }

    fn now(&self) -> Instant {
        self.start + Duration::from_millis(self.milliseconds)
    }

    fn submit(&mut self, tag: u64, priority: Priority) {
        let parts = (0..PARTS).map(|_| Part { file: self.file.clone(), offset: 0, required: BLOCK, position: 0 });
        let slot = Arena::new(0, 1).unwrap().slots.remove(0);
        self.schedule.submit(Name { client: 0, tag }, parts.collect(), slot, priority, self.channel.0.clone());
        self.dispatch();
    }

    fn dispatch(&mut self) {
        let now = self.now();
        self.schedule.dispatch(now);
        for ((drive, running), cost) in self.schedule.drives.iter_mut().zip(&mut self.running).zip(&self.costs) {
            while let Some(Job::Read { request, .. }) = drive.ready.pop_front() {
                drive.meter.start(now);
                running.push_back((running.back().map_or(self.milliseconds, |last| last.0) + cost, request));
            }
        }
    }

    /// Runs until nothing is left; returns each request's tag and the milliseconds until it ended.
    fn run(&mut self) -> Vec<(u64, u64)> {
        let (start, mut ends) = (self.milliseconds, Vec::new());
        while let Some((_, drive)) =
            self.running.iter().zip(0..).filter_map(|(parts, i)| Some((parts.front()?, i))).min()
        {
            let (time, request) = self.running[drive].pop_front().unwrap();
            self.milliseconds = time;
            let now = self.now();
            self.schedule.drives[drive].meter.finish(now, BLOCK);
            self.schedule.drives[drive].load -= 1;
            self.schedule.finish(request, Ending::Finished(Ok(())));
            self.dispatch();
            ends.extend(self.channel.1.try_iter().map(|done| (done.tag, time - start)));
        }
        ends
    }

    fn layer(&mut self, experts: u64) -> Vec<(u64, u64)> {
        (0..experts).for_each(|tag| self.submit(tag, Priority::Needed));
        self.run()
    }
}

#[test]
fn a_needed_read_waits_for_two_prefetched_parts_at_most() {
    let mut simulation = Simulation::new(&[1]);
    simulation.submit(9, Priority::Prefetch);
    assert_eq!(simulation.layer(3), [(0, 2 + 17), (1, 2 + 34), (2, 2 + 51), (9, 68)]);
}

#[test]
fn drives_share_by_rate_and_requests_end_in_turn() {
    for costs in [&[10, 10][..], &[10, 30], &[30, 10], &[10, 20, 70], &[10, 400], &[400, 10]] {
        let mut simulation = Simulation::new(costs);
        // The first layer finds out the rates.
        simulation.layer(16);
        let ideal = PARTS as f64 / costs.iter().map(|&cost| 1.0 / cost as f64).sum::<f64>();
        for (turn, (tag, milliseconds)) in (0..).zip(simulation.layer(16)) {
            assert_eq!(tag, turn, "{costs:?}");
            // A request may end a fast part or two after its ideal time, never a slow one.
            assert!(milliseconds as f64 <= (turn + 1) as f64 * ideal + 30.0, "{costs:?}: {turn} at {milliseconds}");
        }
    }
}

#[test]
fn a_slow_mirror_is_passed_over_until_it_recovers() {
    let mut simulation = Simulation::new(&[10, 1000]);
    let mut request = |mirror_cost| {
        simulation.costs[1] = mirror_cost;
        simulation.layer(1)[0].1
    };
    assert_eq!(request(1000), 1000);
    assert!((0..100).all(|_| request(1000) == 170));
    assert!((0..2000).any(|_| request(10) == 90));
}
