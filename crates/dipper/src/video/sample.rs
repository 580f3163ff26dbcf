//! A made-up job of any task and size, for `plan`, `verify` and `bench`.

use anyhow::Result;
use dipper_media::{Picture, Sound};
use dipper_video::{Job, Model, Reference, Request, Task};

use super::flags::ClipFlags;

/// It is read byte by byte, so it has about as many tokens as a real prompt.
const PROMPT: &str =
    "A dipper bobs on a wet stone in a loud mountain stream, then walks under the water and is gone away.";

/// The request for a clip, with a keyframe or with a reference picture and sound if its task has those.
pub fn request(task: Task, clip: &ClipFlags) -> Request {
    const WIDTH: usize = 640;
    const HEIGHT: usize = 360;
    let pixels = (0..WIDTH * HEIGHT)
        .flat_map(|index| [index % WIDTH / 3, index / WIDTH / 2, index % 251].map(|value| value as u8));
    let picture = Picture { width: WIDTH, height: HEIGHT, pixels: pixels.collect() };
    let tone = |pitch: f32| (0..64_000).map(|sample| 0.3 * (sample as f32 * pitch).sin()).collect();
    let sound = Sound { rate: 32_000, channels: [tone(0.05), tone(0.08)] };
    let mut request = clip.request(PROMPT.into());
    match task {
        Task::Text => {}
        Task::Keyframes => request.first_frame = Some(picture),
        Task::References => request.references = vec![Reference::Image(picture), Reference::Audio(sound)],
    }
    request
}

/// Its job. It needs no tokenizer's files.
pub fn job(model: &Model, request: Request) -> Result<Job> {
    Ok(Job::new(model, &model.prompt.byte_tokenizer(), request)?)
}
