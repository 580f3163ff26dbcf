//! A request's `input`: a flat list of items, of which several make one turn of the assistant.

use dipper_tokens::{Content, Message, Part, Role};
use serde_json::json;

use super::CARRIED_REASONING;
use super::tools::{Tools, flat_name};
use crate::error::Result;
use crate::fields::Fields;
use crate::text::content;
use crate::text::request::Request;

pub fn read_item(mut item: Fields, tools: &mut Tools, request: &mut Request) -> Result<()> {
    let messages = &mut request.conversation.messages;
    match item.optional::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => {
            let role = content::role(&mut item)?;
            add(messages, role, content::read_blocks(Some(item.require("content")?))?);
        }
        "reasoning" => {
            let text = reasoning(item)?;
            // Reasoning opens a turn.
            if messages.last().is_some_and(|last| last.content != Content::default() || !last.tool_calls.is_empty()) {
                messages.push(Message::assistant(""));
            }
            assistant(messages).reasoning_content.get_or_insert_default().push_str(&text);
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let name = flat_name(&mut item)?;
            let mut call = content::call(item.optional("call_id")?, name, item.take("arguments"))?;
            if kind == "custom_tool_call" {
                call.function.arguments = json!({"input": item.required::<String>("input")?});
            }
            assistant(messages).tool_calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => messages.push(Message {
            tool_call_id: item.optional("call_id")?,
            name: item.optional("name")?,
            ..content::message(Role::Tool, content::read_blocks(Some(item.require("output")?))?)
        }),
        "additional_tools" => tools.read(&mut item, request)?,
        "item_reference" => return Err(item.refuse("type", "is item_reference, but nothing is stored; send the item")),
        kind => return Err(item.refuse("type", format!("is {kind:?}, which is not supported"))),
    }
    Ok(())
}

/// The assistant's text joins its turn. So do instructions that follow each other, since many templates take only one.
pub fn add(messages: &mut Vec<Message>, role: Role, said: Content) {
    match (messages.last_mut(), said) {
        (Some(last), Content::Text(text)) if last.role == role && matches!(role, Role::System | Role::Assistant) => {
            content::append(&mut last.content, Part::Text { text });
        }
        (_, said) => messages.push(content::message(role, said)),
    }
}

/// The assistant's turn at the end, which is opened if need be.
fn assistant(messages: &mut Vec<Message>) -> &mut Message {
    add(messages, Role::Assistant, Content::default());
    messages.last_mut().expect("a turn has been opened")
}

/// The fullest form of it that the client has kept.
fn reasoning(mut item: Fields) -> Result<String> {
    let carried = item.or_default::<String>("encrypted_content")?;
    if let Some(text) = carried.strip_prefix(CARRIED_REASONING) {
        return Ok(text.to_owned());
    }
    let texts = [content::read_blocks(item.take("content"))?, content::read_blocks(item.take("summary"))?];
    let text = texts.into_iter().find_map(|said| match said {
        Content::Text(text) if !text.is_empty() => Some(text),
        _ => None,
    });
    Ok(text.unwrap_or_default())
}
