//! The grammar of a function's arguments.

use serde_json::{Map, Value, json};

use super::lark::{Lark, any_of, literal, marker};
use crate::calls::schema::{self, Form, Kind};
use crate::calls::{Marker, Tool};

/// The keywords of an object's schema that a list of its members can honour.
const KEYWORDS: [&str; 6] = ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];

/// All arguments as one JSON object.
pub(super) fn object(lark: &mut Lark, tool: &Tool) -> String {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    schema.entry("type").or_insert("object".into());
    // A function's author seldom says so, and seldom means otherwise.
    if tool.parameters.is_null() || (schema.contains_key("properties") && is_plain(&schema)) {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    lark.json(&schema.into(), tool.strict)
}

/// One argument after another in the schema's order, with strings written bare. `opening` gives what stands before a
/// value, from its key and type, and `end` follows it. None if that cannot express the schema.
pub(super) fn members(
    lark: &mut Lark,
    tool: &Tool,
    opening: impl Fn(&str, Kind) -> String,
    (end, after): (Marker, &str),
) -> Option<String> {
    let Some(root) = tool.parameters.as_object() else { return Some(String::new()) };
    let properties = root.get("properties").map_or(Some(Map::new()), |properties| properties.as_object().cloned())?;
    let required = root.get("required").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    if !is_plain(root) || required.iter().any(|key| key.as_str().is_none_or(|key| !properties.contains_key(key))) {
        return None;
    }
    let mut members = String::new();
    for (key, property) in &properties {
        let forms = schema::forms(property, &tool.parameters).filter(|forms| !forms.is_empty())?;
        let forms = forms
            .into_iter()
            .map(|form| Some(format!("{} {} {after}", opening(key, form.kind), value(lark, tool, form, end)?)));
        let choice = any_of(forms.collect::<Option<Vec<_>>>()?);
        members += &format!("{choice}{} ", if required.iter().any(|other| other == key) { "" } else { "?" });
    }
    Some(members)
}

fn is_plain(schema: &Map<String, Value>) -> bool {
    schema.keys().all(|keyword| KEYWORDS.contains(&keyword.as_str()) || schema::is_annotation(keyword))
}

/// A value and the marker after it.
fn value(lark: &mut Lark, tool: &Tool, Form { kind, mut schema }: Form, end: Marker) -> Option<String> {
    if kind != Kind::String {
        // References start from the root, which is now this schema.
        if Value::from(schema.clone()).to_string().contains(r##""$ref":"#/properties"##) {
            return None;
        }
        for keyword in ["$defs", "definitions"].into_iter().filter(|keyword| tool.parameters.get(keyword).is_some()) {
            schema.insert(keyword.into(), tool.parameters[keyword].clone());
        }
        return Some(format!("{} {}", lark.json(&json!(schema), tool.strict), marker(end)));
    }
    if let Some(values) = schema::listed(&schema) {
        return Some(format!("{} {}", any_of(values.iter().filter_map(Value::as_str).map(literal)), marker(end)));
    }
    let is_limited =
        ["pattern", "format", "minLength", "maxLength"].iter().any(|keyword| schema.contains_key(*keyword));
    (!(is_limited && tool.strict)).then(|| lark.text_until(end))
}
