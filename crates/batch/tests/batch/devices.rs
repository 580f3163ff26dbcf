//! A reply is the same alone, batched, restored from memory and restored from disk, wherever the layers are.

use crate::rig::{Answer, Hardware, MODELS, Rig, ask_all, question, text, work_until};

/// `shared` positions are common to three prompts. The logits may differ by `tolerance` from those of the model alone.
fn check(rig: &Rig, shared: usize, tolerance: f32) {
    let rig = rig.clone().with(|rig| rig.disk = Some(1 << 30));
    let branch = |seed| question(&[text(shared, 0), text(5, seed)].concat(), 4).ending_messages_at(&[shared]);
    let (questions, other) = ([branch(1), branch(2), question(&text(3, 3), 6)], branch(4));
    let mut model = rig.load();
    let expected: Vec<Answer> =
        questions.iter().chain([&other]).map(|question| question.expected(&mut model)).collect();
    drop(model);
    let compare = |answer: &Answer, index: usize, way: &str| {
        let is_near =
            answer.logits.iter().zip(&expected[index].logits).all(|(own, other)| (own - other).abs() <= tolerance);
        assert!(answer.ids == expected[index].ids && is_near, "{:?}, {way}: {answer:?}", rig.folder);
    };

    rig.batch(|batch| {
        // The short one answers between the layers of the long one's chunk.
        let (_ticket, short) = questions[2].send(batch);
        work_until(batch, |_| !short.heard().answer.ids.is_empty());
        let heard = ask_all(&questions[..2], batch);
        heard.iter().enumerate().for_each(|(index, heard)| compare(&heard.answer, index, "batched"));
        compare(&short.heard().answer, 2, "between layers");
        assert_eq!(heard[1].outcome().cached, shared);
        let again = questions[0].ask(batch);
        compare(&again.answer, 0, "from memory");
        assert_eq!(again.outcome().computed, 1);
    });
    rig.batch(|batch| {
        let heard = ask_all(&[questions[1].clone(), other], batch);
        compare(&heard[0].answer, 1, "from disk");
        compare(&heard[1].answer, 3, "from a message's end on disk");
        assert_eq!([0, 1].map(|index| heard[index].outcome().computed), [1, 5]);
    });
    assert_eq!(rig.take_notes(), [""; 0]);
}

fn split(rig: Rig) -> Rig {
    rig.with(|rig| (rig.request.gpu_layers, rig.request.expert_cache) = (Some(2), Some(0.3)))
}

#[test]
fn on_the_cpu() {
    for name in ["k3", "granite", "kimi-linear"] {
        check(&Rig::new(name), 256, 0.0);
        check(
            &Rig::new(name).with(|rig| (rig.request.expert_cache, rig.request.chunk) = (Some(0.2), Some(100))),
            270,
            0.0,
        );
    }
}

#[test]
fn with_layers_on_two_devices() {
    for name in MODELS {
        check(&split(Rig::new(name)).with(|rig| rig.hardware = Hardware::StandIn(Default::default())), 270, 0.0);
    }
}

/// A restored prompt goes on as it would have only if the indexer's keys came back too.
#[test]
fn with_sparse_attention() {
    // Four layers' entries, and the keys of the two with an indexer.
    assert_eq!(Rig::new("glm").load().architecture().state_size().position, 4 * 32 + 2 * 16);
    check(&Rig::new("glm"), 270, 0.0);
    let parted = Rig::new("glm").with(|rig| (rig.request.gpu_layers, rig.request.chunk) = (Some(1), Some(100)));
    check(&parted.with(|rig| rig.hardware = Hardware::StandIn(Default::default())), 270, 0.0);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn on_a_gpu() {
    let on_gpu = |name| Rig::new(name).with(|rig| rig.hardware = Hardware::Gpu);
    check(&on_gpu("granite"), 34, 0.0);
    // A long prompt runs on the GPU and its short rest partly on the CPU, which rounds in its own way.
    check(&split(on_gpu("k3")), 34, 1e-4);
}

#[test]
#[ignore = "needs a CUDA device"]
fn on_cuda() {
    let on_cuda = |name| Rig::new(name).with(|rig| rig.hardware = Hardware::Cuda);
    MODELS.into_iter().for_each(|name| check(&on_cuda(name), 34, 0.0));
    check(&split(on_cuda("k3")), 34, 0.0);
    check(&split(on_cuda("glm")), 34, 0.0);
}
