//! The video autoencoder.

use dipper_golden::{Suite, assert_close, released};
use dipper_media::Picture;
use dipper_network::{Error, Folder, Layout, Result, Stage};
use dipper_stream::blocks::Needs;
use dipper_vae::{VideoLatent, VideoVae, sketch};
use serde_json::{Value, from_value};

use crate::Bench;

crate::everywhere!(decodes, decodes_tiles, encodes, encodes_tiles, gives_the_expected_frames, streams_to_the_same_bits);

fn formula_latent(shape: [usize; 4]) -> VideoLatent {
    let value = |index: u64| ((7 * index * index + 131 * index) % 1009) as f32 / 256.0 - 2.0;
    VideoLatent { shape, values: (0..shape.iter().product::<usize>() as u64).map(value).collect() }
}

/// The decoder's result, `[3, F, H, W]`.
fn decode(bench: &mut Bench, latent: &VideoLatent) -> Vec<f32> {
    let (decoder, mut colours) = (VideoVae::new(&bench.folder).unwrap().decoder, [const { Vec::new() }; 3]);
    bench.rig.run(&bench.folder, decoder.part(), decoder.needs(latent.shape), |stage| {
        decoder.run_unrounded(stage, latent, |frame| {
            colours.iter_mut().zip(frame.chunks(frame.len() / 3)).for_each(|(all, plane)| all.extend_from_slice(plane));
            Ok(())
        })
    });
    colours.concat()
}

/// Encodes all videos in one phase.
fn encode(bench: &mut Bench, videos: &[Vec<Picture>]) -> Vec<VideoLatent> {
    let encoder = VideoVae::new(&bench.folder).unwrap().encoder;
    let sizes: Vec<_> = videos.iter().map(|frames| [frames.len(), frames[0].height, frames[0].width]).collect();
    let work = |stage: &mut Stage| videos.iter().map(|frames| encoder.run(stage, frames)).collect();
    bench.rig.run(&bench.folder, encoder.part(), encoder.needs(&sizes), work).0
}

fn check_stage(bench: &Bench, name: &str, values: &[f32]) {
    let entry = bench.suite.stage(name);
    assert_eq!(
        values.len(),
        from_value::<Vec<usize>>(entry["output_shape"].clone()).unwrap().iter().product::<usize>()
    );
    let sampled: Vec<f32> = values.iter().copied().step_by(entry["stride"].as_u64().unwrap() as usize).collect();
    assert_close(name, &sampled, &bench.suite.tensors(&entry["file"]).values("output"), bench.rig.limit());
}

fn check_decoding(bench: &mut Bench, name: &str) {
    let [_, shape @ ..]: [usize; 5] = from_value(bench.suite.stage(name)["latent_shape"].clone()).unwrap();
    let values = decode(bench, &formula_latent(shape));
    check_stage(bench, name, &values);
}

fn check_encoding(bench: &mut Bench, names: &[&str]) {
    let frames = |entry: &Value| {
        let used = entry["first_frames_used"].as_u64().map_or(usize::MAX, |count| count as usize);
        bench.suite.frames(entry).into_iter().take(used).collect()
    };
    let videos: Vec<_> = names.iter().map(|name| frames(bench.suite.stage(name))).collect();
    for (name, moments) in names.iter().zip(encode(bench, &videos)) {
        assert_eq!(bench.suite.stage(name)["output_shape"], Value::from(moments.shape.to_vec()));
        check_stage(bench, name, &moments.values);
    }
}

fn decodes(bench: &mut Bench) {
    check_decoding(bench, "video_decode");
    check_decoding(bench, "video_decode_chunks");
}

fn decodes_tiles(bench: &mut Bench) {
    check_decoding(bench, "video_decode_tiled");
}

fn encodes(bench: &mut Bench) {
    check_encoding(bench, &["video_encode_image", "video_encode_clip"]);
}

fn encodes_tiles(bench: &mut Bench) {
    check_encoding(bench, &["video_encode_tiled"]);
}

fn gives_the_expected_frames(bench: &mut Bench) {
    let (decoder, mut cases) = (VideoVae::new(&bench.folder).unwrap().decoder, 0);
    let expected = bench.suite.end_to_end().iter().map(|case| bench.suite.tensors(&case["expected"]));
    for expected in expected.filter(|expected| expected.names().contains(&"frames".into())) {
        let latent =
            VideoLatent { shape: expected.shape("video")[1..].try_into().unwrap(), values: expected.values("video") };
        let mut frames = Vec::new();
        bench.rig.run(&bench.folder, decoder.part(), decoder.needs(latent.shape), |stage| {
            decoder.run(stage, &latent, |frame| {
                frames.push(frame);
                Ok(())
            })
        });
        assert_eq!(expected.shape("frames"), [frames.len(), frames[0].height, frames[0].width, 3]);
        let bytes = frames.iter().flat_map(|frame| &frame.pixels).zip(expected.values("frames"));
        let errors: Vec<f64> = bytes.map(|(byte, expected)| f64::from(f32::from(*byte) - expected).abs()).collect();
        let mean = |power: i32| errors.iter().map(|error| error.powi(power)).sum::<f64>() / errors.len() as f64;
        let decibels = 10.0 * (255.0 * 255.0 / mean(2)).log10();
        println!("frames: mean error {:.1e}, {decibels:.1} dB", mean(1));
        assert!(decibels >= 45.0);
        assert!(!bench.is_exact() || (errors.iter().all(|error| *error <= 1.0) && mean(1) <= 0.02));
        cases += 1;
    }
    assert!(cases > 0);
}

fn streams_to_the_same_bits(bench: &mut Bench) {
    let channels = VideoVae::new(&bench.folder).unwrap().geometry.channels;
    // More tiles than one batch holds.
    let latent = formula_latent([channels, 92, 1, 2]);
    let video = [bench.suite.frames(bench.suite.stage("video_encode_clip"))[..18]
        .iter()
        .map(|frame| frame.crop(0, 0, 32, 32))
        .collect()];
    let resident = (decode(bench, &latent), encode(bench, &video));
    bench.rig.most_resident = Some(0);
    assert!(resident == (decode(bench, &latent), encode(bench, &video)));
}

#[test]
fn a_chunk_does_not_depend_on_the_batches_that_its_tiles_fall_into() {
    // Six chunks of three tiles: the first batch ends after one tile of the last.
    let (bench, plane) = (&mut Bench::fixture(), 30);
    let long = formula_latent([6, 32, 1, plane]);
    let end = long.values.chunks(32 * plane).flat_map(|channel| &channel[20 * plane..]).copied().collect();
    let (long, short) = (decode(bench, &long), decode(bench, &VideoLatent { shape: [6, 12, 1, plane], values: end }));
    let frame = 16 * 16 * plane;
    assert_eq!([long.len(), short.len()], [3 * 107 * frame, 3 * 39 * frame]);
    for (long, short) in long.chunks(107 * frame).zip(short.chunks(39 * frame)) {
        // The first five fade in from a chunk that the short latent lacks.
        assert!(long[73 * frame..] == short[5 * frame..]);
    }
}

fn check_geometry(suite: &Suite) {
    let VideoVae { decoder, geometry, .. } = VideoVae::new(&suite.folder(Layout::Diffusers)).unwrap();
    let tables = suite.json(&suite.stage("geometry")["file"]);
    let rows = |table: &str| from_value::<Vec<Vec<usize>>>(tables[table]["rows"].clone()).unwrap();
    for row in rows("tiles") {
        assert_eq!(decoder.tile_starts(row[0]), row[1..]);
    }
    for row in rows("frames") {
        assert_eq!([geometry.frames(row[2]), geometry.latent_frames(row[1])], row[1..3]);
    }
    assert_eq!([geometry.frames(1), geometry.latent_frames(1)], [1, 1]);
}

#[test]
fn tiles_and_frames_are_counted_as_in_the_fixture() {
    check_geometry(&Suite::fixture());
}

#[test]
#[ignore = "needs ../shared"]
fn tiles_and_frames_are_counted_as_in_the_shared_data() {
    check_geometry(&Suite::shared());
}

#[test]
#[ignore = "needs ../shared"]
fn angles_at_the_released_head_size() {
    let suite = Suite::shared();
    let expected = suite.tensors(&suite.stage("rope_released_sizes")["file"]);
    for layout in [Layout::Diffusers, Layout::Original] {
        let decoder = VideoVae::new(&Folder::new(released(layout.pick("", "FL2VA")), layout)).unwrap().decoder;
        let table = decoder.angles(expected.values("vae.positions").as_chunks().0.iter().copied());
        let sines: Vec<f32> = table.chunks(48).flat_map(|row| &row[24..]).copied().collect();
        assert_eq!(sines.len(), expected.values("vae.sin").len());
        assert!(sines.iter().zip(expected.values("vae.sin")).all(|(sine, expected)| (sine - expected).abs() <= 2e-5));
    }
}

/// Larger tiles leave a grid in the picture.
#[test]
fn tiles_have_256_pixels_whatever_the_memory() {
    let bench = &mut Bench::fixture();
    let decoder = VideoVae::new(&bench.folder).unwrap().decoder;
    assert_eq!([256, 320].map(|length| decoder.tile_starts(length)), [vec![0], vec![0, 64]]);
    let wide = formula_latent([6, 7, 1, 20]);
    let first = wide.values.chunks(20).flat_map(|line| &line[..16]).copied().collect();
    let tile = decode(bench, &VideoLatent { shape: [6, 7, 1, 16], values: first });
    for (host, most_resident) in [(1 << 36, None), (1 << 28, Some(0))] {
        (bench.rig.budget.host, bench.rig.most_resident) = (host, most_resident);
        // Up to where the second tile starts, the picture is that of the first 256 pixels decoded alone.
        let frames = decode(bench, &wide);
        assert!(frames.chunks(320).zip(tile.chunks(256)).all(|(line, alone)| line[..64] == alone[..64]));
    }
}

/// A long clip must not run out of memory once its sampling is over.
#[test]
fn the_decoder_needs_no_more_memory_for_a_longer_clip() {
    let decoder = VideoVae::new(&Bench::fixture().folder).unwrap().decoder;
    let [short, long] = [12, 1002].map(|frames| decoder.needs([6, frames, 48, 84]));
    assert_eq!([short.device, short.host], [long.device, long.host]);
    assert_eq!([short.passes, long.passes], [4, 350]);
}

#[test]
fn frames_leave_before_the_rest_is_decoded() {
    let bench = &mut Bench::fixture();
    let (decoder, latent) = (VideoVae::new(&bench.folder).unwrap().decoder, formula_latent([6, 1002, 1, 1]));
    let needs = decoder.needs(latent.shape);
    assert_eq!(needs.passes, 13);
    let (outcome, _) = bench.rig.run(&bench.folder, decoder.part(), Needs { passes: 2, ..needs }, |stage| {
        let outcome = decoder.run(stage, &latent, |_| Err(Error::Interrupted));
        // The first frame left after the first block of the second pass. The rig counts whole passes.
        (2..decoder.part().units.len()).try_for_each(|unit| stage.enter(unit).map(drop))?;
        Ok(outcome)
    });
    assert!(matches!(outcome, Err(Error::Interrupted)));
}

#[test]
fn bad_input_is_refused() {
    let Bench { folder, rig, .. } = &mut Bench::fixture();
    let VideoVae { encoder, decoder, .. } = VideoVae::new(folder).unwrap();
    let message = |outcome: Result<()>| outcome.unwrap_err().to_string();
    let mut spoilt = formula_latent([6, 7, 2, 2]);
    rig.run(folder, decoder.part(), decoder.needs(spoilt.shape), |stage| {
        for shape in [[6, 2, 2, 2], [6, 8, 2, 2], [5, 7, 2, 2], [6, 7, 0, 2]] {
            let refusal = message(decoder.run(stage, &formula_latent(shape), |_| Ok(())));
            assert!(refusal.contains(&format!("{shape:?}")) && refusal.contains("[6, 5n + 2,"), "{refusal}");
        }
        spoilt.values[9] = f32::NAN;
        let refusal = message(decoder.run(stage, &spoilt, |_| panic!("a spoilt frame was shown")));
        assert!(refusal.contains("frame 1 decodes to numbers that are not finite"), "{refusal}");
        Ok(())
    });

    let black = |width: usize, height: usize| Picture { width, height, pixels: vec![0; width * height * 3] };
    rig.run(folder, encoder.part(), encoder.needs(&[]), |stage| {
        for (frames, cause) in [
            (vec![], "without frames"),
            (vec![black(40, 32)], "40×32"),
            (vec![black(32, 16)], "32×16"),
            (vec![black(32, 32), black(64, 32)], "a frame of 64×32"),
        ] {
            assert!(message(encoder.run(stage, &frames).map(drop)).contains(cause), "{cause}");
        }
        Ok(())
    });
}

#[test]
fn a_sketch_shows_what_moves_and_keeps_its_colours() {
    // One cell stands out, and moves along the diagonal.
    let latent = |noise: f32| {
        let mut latent = formula_latent([6, 7, 8, 8]);
        for (index, value) in latent.values.iter_mut().enumerate() {
            let marked = index % 64 == 9 * (index / 64 % 7);
            *value = noise * *value + if marked { [3.0, -1.0, 2.0, 0.5, -2.0, 1.0][index / (7 * 64)] } else { 0.0 };
        }
        latent
    };
    for noise in [0.0, 0.05, 0.1] {
        let sheet = sketch(&latent(noise));
        assert_eq!([sheet.width, sheet.height], [128, 128]);
        let brightness = |[y, x]: [usize; 2]| {
            sheet.crop(8 * x + 4, 8 * y + 4, 1, 1).pixels.into_iter().map(u32::from).sum::<u32>() / 3
        };
        let bright: Vec<_> =
            (0..256).map(|cell| [cell / 16, cell % 16]).filter(|cell| brightness(*cell) > 200).collect();
        assert_eq!(bright, [[0, 0], [2, 10], [12, 4], [14, 14]]);
    }
    let flat = sketch(&VideoLatent { shape: [2, 1, 2, 3], values: vec![0.5; 12] });
    assert_eq!(flat, Picture { width: 24, height: 16, pixels: vec![128; 24 * 16 * 3] });
}
