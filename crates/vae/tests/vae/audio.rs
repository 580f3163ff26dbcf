//! The audio autoencoder. Its weights are F32 in every precision.

use dipper_golden::{Tensors, Trace, assert_close};
use dipper_media::Sound;
use dipper_stream::blocks::Needs;
use dipper_vae::{AudioLatent, AudioVae};

use crate::Bench;

crate::everywhere!(decodes, encodes, gives_the_expected_waveforms, streams_to_the_same_bits);

fn decode(bench: &mut Bench, latent: &AudioLatent) -> (Sound, Trace) {
    let decoder = AudioVae::new(&bench.folder).unwrap().decoder;
    bench.rig.run(&bench.folder, decoder.part(), decoder.needs(latent.shape[2]), |stage| decoder.run(stage, latent))
}

fn encode(bench: &mut Bench, sound: &Sound) -> (AudioLatent, Trace) {
    let encoder = AudioVae::new(&bench.folder).unwrap().encoder;
    let needs = encoder.needs(&[sound.channels[0].len()]);
    bench.rig.run(&bench.folder, encoder.part(), needs, |stage| encoder.run(stage, sound))
}

fn latent(tensors: &Tensors, name: &str) -> AudioLatent {
    AudioLatent { shape: tensors.shape(name).try_into().unwrap(), values: tensors.values(name) }
}

fn stereo(bench: &Bench) -> Sound {
    Sound::read(&bench.suite.path(&bench.suite.stage("audio_encode")["audio"]), 60.0).unwrap()
}

/// Compares a result `[2, samples, channels]` with what is expected as `[2, channels, samples]`.
fn check_intermediate(bench: &Bench, trace: &Trace, expected: &Tensors, name: &str) {
    let [_, channels, samples] = expected.shape(name).try_into().unwrap();
    let turned =
        |side: &[f32]| (0..side.len()).map(|at| side[at % samples * channels + at / samples]).collect::<Vec<_>>();
    let actual: Vec<f32> = trace.results[name].chunks(channels * samples).flat_map(turned).collect();
    assert_close(name, &actual, &expected.values(name), bench.rig.limit());
}

fn decodes(bench: &mut Bench) {
    let expected = bench.suite.tensors(&bench.suite.stage("audio_decode")["file"]);
    let (sound, trace) = decode(bench, &latent(&expected, "latent"));
    for name in ["conv_pre", "ups.0", "resblocks.0.activations.0", "resblocks.0"] {
        check_intermediate(bench, &trace, &expected, name);
    }
    assert_close("waveform", &sound.channels.concat(), &expected.values("waveform"), bench.rig.limit());
    assert_eq!(sound.rate, stereo(bench).rate);
}

fn encodes(bench: &mut Bench) {
    let (expected, sound) = (bench.suite.tensors(&bench.suite.stage("audio_encode")["file"]), stereo(bench));
    let (latent, trace) = encode(bench, &sound);
    check_intermediate(bench, &trace, &expected, "trunk");
    assert_eq!(expected.shape("latent"), latent.shape);
    assert_close("latent", &latent.values, &expected.values("latent"), bench.rig.limit());
}

fn gives_the_expected_waveforms(bench: &mut Bench) {
    let mut cases: Vec<_> =
        bench.suite.end_to_end().iter().map(|case| bench.suite.tensors(&case["expected"])).collect();
    cases.retain(|expected| expected.names().contains(&"waveform".into()));
    assert!(!cases.is_empty());
    for expected in cases {
        let (sound, limit) =
            (decode(bench, &latent(&expected, "audio")).0, if bench.is_exact() { 3e-4 } else { 1.5e-2 });
        assert_close("waveform", &sound.channels.concat(), &expected.values("waveform"), limit);
    }
}

fn streams_to_the_same_bits(bench: &mut Bench) {
    let sound = stereo(bench);
    let round_trip = |bench: &mut Bench| {
        let latent = encode(bench, &sound).0;
        (decode(bench, &latent).0, latent)
    };
    let resident = round_trip(bench);
    bench.rig.most_resident = Some(0);
    assert!(resident == round_trip(bench));
}

/// A voice whose sides are interleaved or mixed cannot be understood.
#[test]
fn left_and_right_stay_apart() {
    let bench = &mut Bench::fixture();
    let Sound { rate, channels: [left, right] } = stereo(bench);
    let mut round_trip = |channels: [&Vec<f32>; 2]| {
        let latent = encode(bench, &Sound { rate, channels: channels.map(Vec::clone) }).0;
        let [left, right] = decode(bench, &latent).0.channels;
        let (first, second) = latent.values.split_at(latent.values.len() / 2);
        [(first.to_vec(), left), (second.to_vec(), right)]
    };
    let [both, only_left, only_right] = [[&left, &right], [&left, &left], [&right, &right]].map(&mut round_trip);
    assert!(both[0].0 != both[1].0 && both[0].1 != both[1].1);
    assert!(both[0] == only_left[1] && both[1] == only_right[0]);
}

#[test]
fn bad_input_is_refused() {
    let Bench { folder, rig, .. } = &mut Bench::fixture();
    let AudioVae { encoder, decoder, channels, rate, .. } = AudioVae::new(folder).unwrap();
    rig.run(folder, decoder.part(), Needs { passes: 1, ..decoder.needs(2) }, |stage| {
        for (shape, count, value, cause) in [
            ([1, channels, 4], 4 * channels, 0.0, "[1, 10, 4]"),
            ([2, channels, 0], 0, 0.0, "[2, 10, 0]"),
            ([2, channels, 2], 7, 0.0, "7 values"),
            ([2, channels, 2], 4 * channels, f32::NAN, "not finite"),
        ] {
            let refusal = decoder.run(stage, &AudioLatent { shape, values: vec![value; count] }).unwrap_err();
            assert!(refusal.to_string().contains(cause), "{refusal}");
        }
        Ok(())
    });
    rig.run(folder, encoder.part(), encoder.needs(&[]), |stage| {
        for (rate, lengths, cause) in
            [(44100, [9, 9], "44100 Hz"), (rate, [9, 8], "9 and 8"), (rate, [0, 0], "0 and 0")]
        {
            let refusal = encoder.run(stage, &Sound { rate, channels: lengths.map(|length| vec![0.0; length]) });
            assert!(refusal.unwrap_err().to_string().contains(cause), "{cause}");
        }
        Ok(())
    });
}
