//! From a conversation that may hold images to a job's prompt.

use std::borrow::Cow;

use dipper_sight::{Image, Lens};
use dipper_text::Placed;
use dipper_tokens::{Attachment, ChatFormat, Conversation, Error, Result, Tokenizer};

/// Far more than a context holds at the usual sizes. Each is decoded before a job is accepted.
const MOST_IMAGES: usize = 256;

/// What a model reads.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// An id for each position. An image has the same one at all of its own.
    pub ids: Vec<u32>,
    /// The positions at which messages end.
    pub boundaries: Vec<usize>,
    /// In the order of their positions.
    pub images: Vec<Placed>,
}

impl Prompt {
    /// Writes a conversation in a model's format. `lens` is the model's, or else the reason why it takes no images.
    pub fn of(
        conversation: &Conversation,
        format: &ChatFormat,
        tokenizer: &Tokenizer,
        lens: &Result<Lens, String>,
    ) -> Result<Self> {
        let count = conversation.images().count();
        if count > MOST_IMAGES {
            return Err(Error::Conversation(format!("there are {count} images, and the limit is {MOST_IMAGES}")));
        }
        let images = conversation.images().map(|file| Self::image(file, lens)).collect::<Result<Vec<_>>>()?;
        let mut sized = Cow::Borrowed(conversation);
        for image in &images {
            sized.to_mut().image_sizes.push(image.size().map(|edge| edge as u32));
        }
        let written = format.prompt(&sized, tokenizer)?;
        let mut prompt = Self { ids: written.ids, boundaries: written.boundaries, images: Vec::new() };
        let mut added = 0;
        for (position, index) in written.images {
            let (start, image) = (position + added, images[index].clone());
            let more = image.tokens() - 1;
            prompt.ids.splice(start..start, std::iter::repeat_n(prompt.ids[start], more));
            prompt.boundaries.iter_mut().filter(|end| **end > start).for_each(|end| *end += more);
            prompt.images.push(Placed { start, image });
            added += more;
        }
        Ok(prompt)
    }

    /// Reads an attachment's header, or says why the model cannot take it.
    pub fn image(Attachment { name, bytes }: &Attachment, lens: &Result<Lens, String>) -> Result<Image> {
        let refusal = |reason| Error::Conversation(format!("{name} is an image, and this model takes none: {reason}"));
        Image::new(name, bytes.clone(), lens.as_ref().map_err(refusal)?)
            .map_err(|error| Error::Conversation(error.to_string()))
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, ..Self::default() }
    }
}
