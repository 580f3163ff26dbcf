//! Chunks, resets and several sequences at once.

use dipper_text::{Error, Input, Logits};

use crate::rig::{Rig, fixture, greedy, prompt};

#[test]
fn no_bit_depends_on_chunks_or_threads() {
    for name in ["k3", "kimi-linear", "granite", "qwen3-moe", "glm"] {
        let (rig, prompt) = (Rig::new(fixture(name)), prompt(270, 1));
        let expected = greedy(&mut rig.load().unwrap(), &prompt, 4).unwrap();
        for (chunk, threads) in [(1, 1), (7, 2), (64, 3), (256, 1)] {
            let rig = rig.clone().with(|rig| (rig.request.chunk, rig.threads) = (Some(chunk), threads));
            assert!(greedy(&mut rig.load().unwrap(), &prompt, 4).unwrap() == expected, "{name} in chunks of {chunk}");
        }
    }
}

#[test]
fn sequences_in_one_step_do_not_touch_each_other() {
    for (name, expert_cache) in [("k3", None), ("granite", None), ("olmoe", None), ("glm", None), ("k3", Some(0.2))] {
        let rig =
            Rig::new(fixture(name)).with(|rig| (rig.request.sequences, rig.request.expert_cache) = (20, expert_cache));
        let mut model = rig.load().unwrap();
        let prompts: Vec<_> = (0..20).map(|index| prompt(index + 4, index as u64)).collect();
        let alone: Vec<f32> = prompts.iter().flat_map(|prompt| greedy(&mut model, prompt, 1).unwrap().logits).collect();

        // Each sequence reads most of its prompt alone, and its last one to three tokens in the shared step.
        let (mut sequences, mut tails) = (Vec::new(), Vec::new());
        for (index, prompt) in prompts.iter().enumerate() {
            let (head, tail) = prompt.split_at(prompt.len() - 1 - index % 3);
            let mut sequence = model.open().unwrap();
            model.prefill(&mut sequence, head, Logits::Last, None).unwrap();
            sequences.push(sequence);
            tails.push(tail);
        }
        let mut inputs: Vec<_> =
            sequences.iter_mut().zip(tails).map(|(sequence, ids)| Input { sequence, ids }).collect();
        assert!(model.decode(&mut inputs).unwrap() == alone, "{name}");
    }
}

#[test]
fn a_reset_sequence_is_as_good_as_new() {
    let mut model = Rig::new(fixture("k3")).load().unwrap();
    let mut sequence = model.open().unwrap();
    let fresh = model.prefill(&mut sequence, &prompt(9, 1), Logits::Last, None).unwrap().to_vec();
    assert_ne!(model.prefill(&mut sequence, &prompt(9, 1), Logits::Last, None).unwrap(), fresh);
    model.reset(&mut sequence).unwrap();
    assert_eq!(model.prefill(&mut sequence, &prompt(9, 1), Logits::Last, None).unwrap(), fresh);
}

#[test]
fn refused_tokens_leave_the_sequence_as_it_was() {
    let mut model = Rig::new(fixture("k3")).with(|rig| rig.request.context = 8..=8).load().unwrap();
    let expected = greedy(&mut model, &prompt(8, 1), 1).unwrap().logits;
    let mut sequence = model.open().unwrap();
    let mut refusal = |ids: &[u32]| model.prefill(&mut sequence, ids, Logits::Last, None).unwrap_err();
    assert!(matches!(refusal(&prompt(9, 1)), Error::BeyondContext { tokens: 9, context: 8 }));
    assert!(matches!(refusal(&[1, 70_000]), Error::UnknownToken { id: 70_000, .. }));
    assert_eq!(model.prefill(&mut sequence, &prompt(8, 1), Logits::Last, None).unwrap(), expected);
}
