//! Files that change, caches that cannot be written, and rings that are abandoned.

use std::fs::{self, File};

use dipper_ops::{Backend, Reference};
use dipper_stream::blocks::Ring;
use dipper_stream::plan::{Activations, Footprint, Request};
use dipper_stream::{Devices, Error, Library, Plan, Precision, Residence, Rounding, StackSpec, Unit, stored};

use crate::devices::Lagging;
use crate::rig::{AMPLE, Rig, files, gpu_budget, host_budget, options, passes};

fn cut(rig: &Rig) {
    File::options().write(true).open(rig.shard()).unwrap().set_len(4096).unwrap();
}

#[test]
fn a_file_cut_in_the_middle_of_a_run_is_named_and_all_is_freed() {
    for shared in [true, false] {
        let rig = Rig::new(Precision::Exact);
        let (plan, mut gpu) = (rig.plans(Some(shared)).pop().unwrap(), Lagging::new(shared));
        let (mut ring, tensors) = (rig.load(&plan, &mut gpu).unwrap(), Rig::activations(&mut gpu));
        (0..3).for_each(|unit| rig.step(&mut ring, unit, tensors, &mut gpu).unwrap());
        cut(&rig);
        // The first unit is left out: it may be mapped, and only the command turns a fault there into an error.
        let errors: Vec<_> = (3..10).filter_map(|unit| rig.step(&mut ring, unit, tensors, &mut gpu).err()).collect();
        assert!(errors.len() > 1 && ring.check_files().is_err());
        assert!(errors.iter().all(|error| error.to_string().contains("model.safetensors")), "{errors:?}");
        tensors.into_iter().for_each(|tensor| gpu.free(tensor));
        ring.unload(&mut gpu).unwrap();
        assert!(gpu.counters().bytes_held == 0 && gpu.pinned.is_empty());
    }
}

#[test]
fn a_load_that_fails_leaves_nothing_behind() {
    let rig = Rig::new(Precision::Exact);
    let (library, mut gpu) = (rig.library(), Lagging::new(false));
    let plan = rig.plan(gpu_budget(AMPLE, AMPLE, false), Some(4)).unwrap();
    let length = fs::metadata(rig.shard()).unwrap().len();
    File::options().write(true).open(rig.shard()).unwrap().set_len(length - 2).unwrap();
    let Err(error) = Ring::load(library, plan, &mut gpu, &rig.options) else { panic!("the file was cut") };
    assert!(error.to_string().contains("model.safetensors"), "{error}");
    let counters = gpu.counters().clone();
    assert!(counters.peak_bytes_held > 0 && counters.bytes_held == 0 && gpu.pinned.is_empty());
}

#[test]
fn without_a_cache_rounded_weights_can_stay_but_not_stream() {
    let mut rig = Rig::new(Precision::Native);
    let plan = rig.plan(host_budget(AMPLE), None).unwrap();
    let expected = rig.run(&plan, &passes(1), &mut Reference::default());
    rig.options.cache_root = rig.shard().join("not-a-folder");
    assert_eq!(rig.run(&plan, &passes(1), &mut Reference::default()), expected);
    let streamed = rig.plan(host_budget(AMPLE), Some(0)).unwrap();
    assert!(matches!(rig.load(&streamed, &mut Reference::default()), Err(Error::Cache { .. })));
}

#[test]
fn a_ring_dropped_with_reads_under_way_leaves_its_weights_usable() {
    let mut rig = Rig::new(Precision::Exact);
    let plan = rig.plan(host_budget(AMPLE), Some(0)).unwrap();
    let expected = rig.run(&plan, &[1], &mut Reference::default());
    rig.options.disk_rate = Some(4 << 20);
    let backend: &mut dyn Backend = &mut Reference::default();
    let (mut ring, tensors) = (rig.load(&plan, backend).unwrap(), Rig::activations(backend));
    let held = ring.enter(1, backend).unwrap();
    drop(ring);
    rig.record(&held, tensors, backend).unwrap();
    assert!(backend.fetch(tensors[0]).unwrap().into_iter().map(f32::to_bits).eq(expected));
}

#[test]
fn experts_that_would_fill_the_drive_are_refused_before_any_is_written() {
    let folder = tempfile::tempdir().unwrap();
    // One tensor of holes, from which every matrix is cut. In 8 bits they come to three times what is free.
    const SIDE: usize = 1 << 14;
    let count = stored::free_bytes(folder.path()).unwrap() as usize / (SIDE * SIDE) + 1;
    let bytes = 2 * SIDE * SIDE;
    let header = format!(r#"{{"w.weight":{{"dtype":"BF16","shape":[{SIDE},{SIDE}],"data_offsets":[0,{bytes}]}}}}"#);
    let shard = folder.path().join("model.safetensors");
    fs::write(&shard, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    File::options().write(true).open(shard).unwrap().set_len((8 + header.len() + bytes) as u64).unwrap();

    let experts = [(); 3].map(|()| StackSpec { count, ..StackSpec::whole("w", SIDE, SIDE, Rounding::Any) });
    let library = Library::open(files(&folder), vec![Unit { experts: Some(experts), ..Unit::default() }]).unwrap();
    let activations = Activations { row: 1, widest_row: 1, fixed: 0, position: 0, chosen_experts: 1 };
    let request = Request {
        context: 1..=1,
        longest_prompt: 1,
        chunk: None,
        sequences: 1,
        snapshots: 0..=0,
        expert_cache: Some(0.0),
        gpu_layers: None,
    };
    let footprint = Footprint::new(&library, Precision::Int8, activations, true).unwrap();
    let plan = Plan::new(&footprint, host_budget(AMPLE), &request).unwrap();
    let (cache, devices) =
        (folder.path().join("cache"), &mut Devices { cpu: Box::new(Reference::default()), gpu: None });
    let message = Residence::load(library, plan, devices, &options(&cache)).err().unwrap().to_string();
    assert!(message.contains("is free (--precision native"), "{message}");
    assert!(stored::list(&cache)[0].bytes < 4096);
}
