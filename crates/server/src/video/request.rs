//! Reads a request for a clip. OpenAI's parameters and MiniMax's may be mixed, but no thing may be said twice.

use std::path::Path;
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::form::Upload;
use super::maker::{Given, Order, Role};
use super::source::{AllowedFiles, Source};
use crate::error::{ApiError, Result};
use crate::fields::{Field, Fields};

const MOST_PROMPT_BYTES: usize = 32 << 10;

/// Above what the model takes, so that it can name its own limits.
const MOST_INPUTS: usize = 32;

/// The parameters that are files. The last three may repeat.
const FILES: [(&str, Role); 5] = [
    ("input_reference", Role::FirstFrame),
    ("last_frame", Role::LastFrame),
    ("reference_image", Role::Picture),
    ("reference_video", Role::Video),
    ("reference_audio", Role::Sound),
];

type Input = Given<(Role, Source)>;

/// An order whose inputs are not on disk yet.
pub struct Submission {
    order: Order,
    inputs: Vec<Input>,
}

impl Submission {
    pub fn read(mut body: Fields, uploads: Vec<Upload>, allowed: &AllowedFiles) -> Result<Self> {
        let mut target = body.object("target")?;
        let own_steps = body.take("steps").map(given).transpose()?;
        let order = Order {
            prompt: prompt(body.require("prompt")?)?,
            size: body.take("size").filter(|size| size.value != "auto").map(size).transpose()?,
            short_edge: target.take("short_edge").map(given).transpose()?,
            aspect: target.take("aspect_ratio").filter(|aspect| aspect.value != "auto").map(aspect).transpose()?,
            seconds: either(
                body.take("seconds").map(seconds).transpose()?,
                target.take("duration_seconds").map(seconds).transpose()?,
            )?,
            steps: either(own_steps, body.take("num_inference_steps").map(steps_between).transpose()?)?,
            video_shift: body.take("flow_shift").map(given).transpose()?,
            audio_shift: body.take("audio_flow_shift").map(given).transpose()?,
            preset: body.take("preset").map(given).transpose()?,
            seed: body.optional("seed")?,
            inputs: Vec::new(),
        };
        exclude(order.size.as_ref(), order.short_edge.as_ref())?;
        exclude(order.size.as_ref(), order.aspect.as_ref())?;
        let inputs = inputs(&mut body, uploads, allowed)?;
        check_task(body.take("task"), &inputs)?;
        body.only("n", 1.into())?;
        body.ignore(&["model", "user"]);
        target.finish()?;
        body.finish()?;
        Ok(Self { order, inputs })
    }

    /// Writes what was sent into `folder`. The names have no ending, since a file's kind is told by its content.
    pub fn into_order(self, folder: &Path) -> io::Result<Order> {
        let Self { mut order, inputs } = self;
        for (index, Given { parameter, value: (role, source) }) in inputs.into_iter().enumerate() {
            let own = folder.join(format!("input-{index}"));
            let path = match source {
                Source::Sent(bytes) => fs::write(&own, bytes).map(|()| own)?,
                Source::File(path) => path,
            };
            order.inputs.push(Given { parameter, value: (role, path) });
        }
        Ok(order)
    }
}

fn given<T: DeserializeOwned>(field: Field) -> Result<Given<T>> {
    Ok(Given { parameter: field.path.clone(), value: field.parse()? })
}

fn exclude<A, B>(first: Option<&Given<A>>, second: Option<&Given<B>>) -> Result<()> {
    let Some((first, second)) = first.zip(second) else { return Ok(()) };
    Err(second.refuse(format!("cannot stand beside `{}`; leave one out", first.parameter)).0)
}

fn either<T>(first: Option<Given<T>>, second: Option<Given<T>>) -> Result<Option<Given<T>>> {
    exclude(first.as_ref(), second.as_ref()).map(|()| first.or(second))
}

fn prompt(field: Field) -> Result<String> {
    let prompt = given::<String>(field)?;
    match prompt.value.len() {
        _ if prompt.value.trim().is_empty() => Err(prompt.refuse("is empty; say what the clip shows").0),
        ..=MOST_PROMPT_BYTES => Ok(prompt.value),
        bytes => Err(prompt.refuse(format!("has {bytes} bytes, and the limit is {MOST_PROMPT_BYTES}")).0),
    }
}

/// Two numbers with a sign between them.
fn pair<T: std::str::FromStr>(field: Field, signs: &[char], example: &str) -> Result<Given<[T; 2]>> {
    let halves = field.value.as_str().and_then(|text| text.split_once(signs));
    match halves.map(|(first, second)| [first, second].map(|half| half.trim().parse())) {
        Some([Ok(first), Ok(second)]) => Ok(Given { parameter: field.path, value: [first, second] }),
        _ => Err(field.refuse(format!("must be auto, or two numbers such as {example}"))),
    }
}

fn size(field: Field) -> Result<Given<[usize; 2]>> {
    pair(field, &['x', 'X', '×'], "1280x720")
}

fn aspect(field: Field) -> Result<Given<[f64; 2]>> {
    pair(field, &[':'], "16:9")
}

/// OpenAI's are a string.
fn seconds(mut field: Field) -> Result<Given<f64>> {
    if let Some(number) = field.value.as_str().and_then(|text| text.trim().parse().ok()) {
        field.value = Value::Number(number);
    }
    given(field)
}

/// MiniMax's server counts the noise levels, which are one more than the steps between them.
fn steps_between(field: Field) -> Result<Given<usize>> {
    match given::<usize>(field)? {
        levels if levels.value < 2 => Err(levels.refuse("counts noise levels, so it must be at least 2").0),
        levels => Ok(Given { value: levels.value - 1, ..levels }),
    }
}

fn is_keyframe(input: &Input) -> bool {
    matches!(input.value.0, Role::FirstFrame | Role::LastFrame)
}

fn inputs(body: &mut Fields, uploads: Vec<Upload>, allowed: &AllowedFiles) -> Result<Vec<Input>> {
    let conditions = body.objects("conditions")?;
    if conditions.len() + uploads.len() > MOST_INPUTS {
        return Err(ApiError::invalid(format!("there are more than {MOST_INPUTS} inputs; send fewer")));
    }
    let mut inputs = conditions.into_iter().map(|fields| condition(fields, allowed)).collect::<Result<Vec<_>>>()?;
    for (name, role) in FILES {
        if let Some(field) = body.take(name) {
            inputs.push(Given { parameter: name.into(), value: (role, allowed.source(&uri_in(field)?)?) });
        }
    }
    for (parameter, bytes) in uploads {
        let Some(&(_, role)) = FILES.iter().find(|(name, _)| *name == parameter.trim_end_matches("[]")) else {
            let names = FILES.map(|(name, _)| name).join(", ");
            return Err(ApiError::parameter(&parameter, format!("takes no file; those that do are {names}")));
        };
        inputs.push(Given { parameter, value: (role, Source::Sent(bytes)) });
    }
    for role in [Role::FirstFrame, Role::LastFrame] {
        let mut frames = inputs.iter().filter(|input| input.value.0 == role);
        exclude(frames.next(), frames.next())?;
    }
    Ok(inputs)
}

/// A URI, alone or in OpenAI's object.
fn uri_in(field: Field) -> Result<Field> {
    if !field.value.is_object() {
        return Ok(field);
    }
    let mut object = field.object()?;
    let uri = object.take("image_url");
    object.finish()?;
    uri.ok_or_else(|| object.refuse("image_url", "is required"))
}

/// One of MiniMax's `conditions`.
fn condition(mut fields: Fields, allowed: &AllowedFiles) -> Result<Input> {
    let role = match (fields.required::<String>("role")?.as_str(), fields.required::<String>("type")?.as_str()) {
        ("keyframe", "image") => match fields.required::<i64>("frame_index")? {
            0 => Role::FirstFrame,
            -1 => Role::LastFrame,
            _ => return Err(fields.refuse("frame_index", "must be 0 for the first frame, or -1 for the last")),
        },
        ("keyframe", _) => return Err(fields.refuse("type", "must be image, for a keyframe")),
        ("reference", "image") => Role::Picture,
        ("reference", "video" | "video_audio") => Role::Video,
        ("reference", "audio") => Role::Sound,
        ("reference", _) => return Err(fields.refuse("type", "must be image, video, video_audio or audio")),
        _ => return Err(fields.refuse("role", "must be keyframe or reference")),
    };
    if fields.peek("start_time_seconds") == Some(&json!(0.0)) {
        fields.ignore(&["start_time_seconds"]);
    }
    fields.only("start_time_seconds", 0.into())?;
    let uri = fields.require("uri")?;
    fields.finish()?;
    Ok(Given { value: (role, allowed.source(&uri)?), parameter: uri.path })
}

/// The inputs decide the task, so one that is named must agree with them.
fn check_task(task: Option<Field>, inputs: &[Input]) -> Result<()> {
    let actual = match inputs {
        [] => "t2va",
        _ if inputs.iter().all(is_keyframe) => "fl2va",
        _ => "ref2va",
    };
    match task {
        Some(task) if task.value != actual => Err(task.refuse(format!("must be {actual} with these inputs"))),
        _ => Ok(()),
    }
}
