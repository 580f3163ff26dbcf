//! Conversations, and the formats that turn them into prompts.

mod arguments;
mod conversation;
mod jinja;
mod python_json;
mod template;
mod xtml;

use std::path::Path;

use crate::{Error, Reply, Result, Tokenizer};
pub use conversation::{Content, Conversation, Effort, Function, Message, Part, Role, ToolCall};
use template::Template;
pub(crate) use xtml::Xtml;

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
            Format::Xtml(xtml) => xtml.render(conversation, tokenizer),
            Format::Template(template) => tokenizer.encode_shielded(&template.render(conversation)?),
        }
    }

    /// A reader for the ids that the model generates after this conversation's prompt.
    pub fn reply(&self, conversation: &Conversation, stop_strings: &[String]) -> Reply {
        match &self.0 {
            Format::Xtml(xtml) => Reply::xtml(*xtml, conversation.thinking, stop_strings),
            Format::Template(template) => template.reply(conversation, stop_strings),
        }
    }
}
