use dipper_golden::{Hardware, Rig, Suite, Trace, assert_close};
use dipper_media::Picture;
use dipper_network::{Folder, Layout};
use dipper_stream::Precision;
use serde_json::Value;

use super::{assert_refused, fixture, grey, open};
use crate::{Attachment, Encoder, Presentation, Sights, Tokenizer};

/// A checkpoint on a device.
struct Bench {
    suite: Suite,
    folder: Folder,
    encoder: Encoder,
    tokenizer: Tokenizer,
    rig: Rig,
}

impl Bench {
    fn new(suite: Suite, layout: Layout, rig: Rig) -> Self {
        let folder = suite.folder(layout);
        let (encoder, tokenizer) = open(&folder);
        Self { suite, folder, encoder, tokenizer, rig }
    }

    fn look(&mut self, presentation: &Presentation) -> (Sights, Trace) {
        let vision = &self.encoder.vision;
        self.rig.run(&self.folder, vision.part(), vision.needs(presentation), |stage| vision.run(stage, presentation))
    }

    fn embed(&mut self, presentation: &Presentation) -> (Vec<f32>, Trace) {
        let sights = if presentation.pairs.is_empty() { Sights::default() } else { self.look(presentation).0 };
        let (language, needs) = (&self.encoder.language, self.encoder.language.needs(presentation));
        self.rig.run(&self.folder, language.part(), needs, |stage| language.run(stage, presentation, &sights))
    }

    /// The request of an end-to-end case.
    fn present(&self, case: &Value) -> Presentation {
        let frames = |entry: &Value| match entry["type"].as_str() {
            Some("audio") => Vec::new(),
            _ => self.suite.frames(entry).into_iter().take(case["output_frames"].as_u64().unwrap() as usize).collect(),
        };
        let keyframes = ["first_frame", "last_frame"].into_iter().filter_map(|key| case.get(key));
        let keyframes: Vec<Picture> = keyframes.map(|file| Picture::read(&self.suite.path(file)).unwrap()).collect();
        let references: Vec<_> =
            case["references"].as_array().into_iter().flatten().map(|entry| (entry, frames(entry))).collect();
        let references = references.iter().map(|(entry, frames)| match entry["type"].as_str() {
            Some("audio") => Attachment::Sound,
            Some("image") => Attachment::Picture(&frames[0]),
            _ => Attachment::Video { frames, has_sound: entry.get("audio").is_some() },
        });
        let attachments: Vec<_> = keyframes.iter().map(Attachment::Picture).chain(references).collect();
        self.encoder.present(&self.tokenizer, &attachments, case["prompt"].as_str().unwrap()).unwrap()
    }

    fn check_text(&mut self) {
        let stage = self.suite.stage("text_encoder");
        let expected = self.suite.tensors(&stage["file"]);
        let presentation = self.encoder.present(&self.tokenizer, &[], stage["prompt"].as_str().unwrap()).unwrap();
        assert_eq!(presentation.ids, expected.ids("token_ids"));
        let (embedding, trace) = self.embed(&Presentation::of_ids(presentation.ids));
        assert_eq!(embedding, trace.results["hidden.50"]);
        for name in expected.names().iter().filter(|name| *name != "token_ids") {
            assert_close(name, &trace.results[name], &expected.values(name), self.rig.limit());
        }
    }

    fn check_vision(&mut self, name: &str) {
        let stage = self.suite.stage(name);
        let (expected, frames) = (self.suite.tensors(&stage["file"]), self.suite.frames(stage));
        let attachment = match stage["frames_used"].as_array().and_then(|used| used.last()?.as_u64()) {
            Some(last) => Attachment::Video { frames: &frames[..=last as usize], has_sound: false },
            None => Attachment::Picture(&frames[0]),
        };
        let presentation = self.encoder.present(&self.tokenizer, &[attachment], "a").unwrap();
        let [rows, columns] = presentation.pairs[0].grid(16);
        assert_eq!(expected.ids("grid_thw"), [presentation.pairs.len(), rows, columns].map(|size| size as u32));
        let (_, trace) = self.look(&presentation);
        for name in expected.names().iter().filter(|name| *name != "grid_thw") {
            assert_close(name, &trace.results[name], &expected.values(name), self.rig.limit());
        }
    }

    fn check_requests(&mut self) {
        for case in self.suite.end_to_end().to_vec() {
            let (presentation, expected) = (self.present(&case), self.suite.tensors(&case["trace"]));
            assert_eq!(presentation.ids, expected.ids("token_ids"));
            let by_axis = (0..3).flat_map(|axis| presentation.positions.iter().map(move |position| position[axis]));
            assert_eq!(Vec::from_iter(by_axis), expected.ids("mrope_positions"));
            let tags: Vec<u32> = presentation.is_visual.iter().map(|is_visual| u32::from(!is_visual)).collect();
            assert_eq!(tags, expected.ids("row_tags")[..tags.len()]);
            let (name, embedding) = (case["name"].as_str().unwrap(), self.embed(&presentation).0);
            assert_close(name, &embedding, &expected.values("prompt_embeds"), self.rig.limit());
        }
    }

    /// Neither where the weights stay nor how the pairs are grouped may change a bit.
    fn check_streaming(&mut self) {
        let case = self.suite.end_to_end().iter().find(|case| case["name"] == "ref2va_video").unwrap();
        let presentation = self.present(case);
        let resident = self.embed(&presentation).0;
        for most_resident in [3, 0] {
            self.rig.most_resident = Some(most_resident);
            assert_eq!(self.embed(&presentation).0, resident);
        }
        self.encoder.vision.patches_per_pass = 24;
        assert_eq!(self.encoder.vision.needs(&presentation).passes, 2);
        assert_eq!(self.embed(&presentation).0, resident);
    }
}

fn check(suite: &Suite, layout: Layout, hardware: Hardware) {
    for precision in [Precision::Exact, Precision::Native] {
        println!("{layout:?}, {hardware:?}, {precision:?}");
        let mut bench = Bench::new(suite.clone(), layout, Rig::new(hardware, precision));
        bench.check_text();
        bench.check_vision("vision_image");
        bench.check_vision("vision_video");
        bench.check_requests();
        bench.check_streaming();
        // A picture in chunks of which the last is short, and a video in a pass for each pair.
        for (name, patches) in [("vision_image", 16), ("vision_video", 4)] {
            bench.encoder.vision.patches_per_pass = patches;
            bench.check_vision(name);
        }
    }
}

#[test]
fn the_fixture_matches() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Cpu);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn the_fixture_matches_on_a_gpu() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Gpu);
}

#[test]
#[ignore = "needs ../shared"]
fn the_shared_checkpoint_matches() {
    check(&Suite::shared(), Layout::Diffusers, Hardware::Cpu);
    check(&Suite::shared(), Layout::Original, Hardware::Cpu);
}

#[test]
#[ignore = "needs ../shared and a Vulkan or Metal device"]
fn the_shared_checkpoint_matches_on_a_gpu() {
    check(&Suite::shared(), Layout::Diffusers, Hardware::Gpu);
    check(&Suite::shared(), Layout::Original, Hardware::Gpu);
}

#[test]
#[ignore = "needs a CUDA device"]
fn the_fixture_matches_on_cuda() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Cuda);
}

#[test]
#[ignore = "needs ../shared and a CUDA device"]
fn the_shared_checkpoint_matches_on_cuda() {
    check(&Suite::shared(), Layout::Diffusers, Hardware::Cuda);
    check(&Suite::shared(), Layout::Original, Hardware::Cuda);
}

#[test]
fn the_language_model_refuses_what_it_cannot_read() {
    let (encoder, tokenizer) = open(&fixture());
    let (language, plain) = (&encoder.language, Presentation::of_ids(vec![1, 2, 3]));
    let unseen = encoder.present(&tokenizer, &[Attachment::Picture(&grey(64, 64))], "a").unwrap();
    Rig::new(Hardware::Cpu, Precision::Exact).run(&fixture(), language.part(), language.needs(&plain), |stage| {
        let mut run = |presentation: &Presentation| language.run(stage, presentation, &Sights::default());
        assert_refused(run(&Presentation::of_ids(Vec::new())), "no tokens");
        assert_refused(run(&Presentation::of_ids(vec![1, u32::MAX])), "has the token 4294967295");
        assert_refused(run(&unseen), "run the vision tower");
        run(&plain)
    });
}
