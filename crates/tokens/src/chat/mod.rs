//! Conversations, and the formats that turn them into prompts.

mod arguments;
mod conversation;
mod jinja;
mod python_json;
mod template;
mod xtml;

use std::path::Path;

use crate::guide::Demands;
use crate::{Error, Grammars, Guide, Reply, Result, Tokenizer};
pub use conversation::{Attachment, Content, Conversation, Effort, Function, Message, Part, Role, ToolCall};
use template::Template;
pub(crate) use xtml::Xtml;

/// A conversation as a model reads it.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// Its tokens.
    pub ids: Vec<u32>,
    /// The positions at which messages end, where a later conversation is likely to part from this one.
    pub boundaries: Vec<usize>,
    /// The position of the one id that stands for each image, with the image's index in [`Conversation::images`].
    pub images: Vec<(usize, usize)>,
}

/// The way in which a model expects a conversation to be written.
#[derive(Debug)]
pub struct ChatFormat(Format);

#[derive(Debug)]
enum Format {
    Xtml(Xtml),
    Template(Box<Template>),
}

impl ChatFormat {
    /// Kimi K3's XTML if the tokenizer has its control tokens, and otherwise the Jinja template in `folder`.
    pub fn open(folder: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        if let Some(xtml) = Xtml::find(tokenizer) {
            return Ok(Self(Format::Xtml(xtml)));
        }
        let template = Template::open(folder, tokenizer)?.ok_or_else(|| {
            Error::file(
                folder,
                "has no chat template, so it may be a base model; use --raw to continue the text as it is",
            )
        })?;
        Ok(Self(Format::Template(Box::new(template))))
    }

    /// The prompt for a conversation. No text in the conversation can become a control token.
    pub fn render(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        match &self.0 {
            Format::Xtml(xtml) => Ok(xtml.render(conversation, tokenizer)?.0),
            Format::Template(template) => tokenizer.encode_shielded(&template.render(conversation, false)?),
        }
    }

    /// [`render`](Self::render), with the ends of the messages, and with what a template lacks for function calls.
    pub fn prompt(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<Prompt> {
        let (ids, images) = match &self.0 {
            Format::Xtml(xtml) => xtml.render(conversation, tokenizer)?,
            Format::Template(template) => (tokenizer.encode_shielded(&template.prompt(conversation)?)?, Vec::new()),
        };
        let is_end = |id: u32| match &self.0 {
            Format::Xtml(xtml) => id == xtml.end_of_message,
            Format::Template(_) => tokenizer.end_ids().contains(&id),
        };
        Ok(Prompt { boundaries: (1..=ids.len()).filter(|after| is_end(ids[after - 1])).collect(), ids, images })
    }

    /// What keeps the reply to the conversation's `response_format`, `tool_choice` and strict functions, if it has any.
    pub fn guide(&self, grammars: &Grammars, conversation: &Conversation) -> Result<Option<Guide>> {
        let Some(demands) = Demands::of(conversation)? else { return Ok(None) };
        let grammar = match &self.0 {
            Format::Xtml(xtml) => demands.in_xtml(*xtml, conversation.thinking),
            Format::Template(template) => template.grammar(&demands, conversation)?,
        };
        grammars.guide(grammar, demands.subject()).map(Some)
    }

    /// A reader for the ids that the model generates after this conversation's prompt.
    pub fn reply(&self, conversation: &Conversation, stop_strings: &[String]) -> Reply {
        match &self.0 {
            Format::Xtml(xtml) => Reply::xtml(*xtml, conversation.thinking, stop_strings),
            Format::Template(template) => template.reply(conversation, stop_strings),
        }
    }
}
