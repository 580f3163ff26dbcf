//! Writes grammars in the dialect of Lark that `llguidance` reads.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::calls::Marker;

/// Any text without control tokens, or none.
pub(super) const TEXT: &str = "TEXT?";
/// A little whitespace, or none.
pub(super) const GAP: &str = "GAP?";

/// The rules so far. Everything else is an expression, as a string.
#[derive(Default)]
pub(super) struct Lark {
    rules: String,
    count: usize,
}

impl Lark {
    /// Gives an expression a name.
    pub(super) fn rule(&mut self, expression: &str) -> String {
        self.define("", expression)
    }

    fn define(&mut self, attributes: &str, expression: &str) -> String {
        self.count += 1;
        let name = format!("rule_{}", self.count);
        writeln!(self.rules, "{name}{attributes}: {expression}").expect("a string takes any text");
        name
    }

    /// Any text up to and with the first `marker`.
    pub(super) fn text_until(&mut self, marker: Marker) -> String {
        match marker.id {
            Some(id) => format!("{TEXT} {}", token(id)),
            None => self.define("[lazy]", &format!("/(?s:.)*/ {}", literal(marker.spelling))),
        }
    }

    /// JSON that follows `schema`. Unless it is `strict`, keywords that cannot be enforced are passed over.
    pub(super) fn json(&mut self, schema: &Value, strict: bool) -> String {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        narrow_bounds(&mut schema);
        // With no bound, a weak model writes whitespace until its tokens run out.
        schema["x-guidance"] = json!({"whitespace_pattern": r"[ \n\t]{1,40}", "lenient": !strict});
        self.rule(&format!("%json {schema}"))
    }

    pub(super) fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}TEXT: /(?s:.)+/\nGAP: /[ \\n]{{1,2}}/\n", self.rules)
    }
}

/// Generated schemas bound a number by its type's whole range, which `llguidance` refuses. A narrower one is still kept to.
fn narrow_bounds(schema: &mut Value) {
    const WIDEST: i64 = 1 << 53;
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(narrow_bounds),
        Value::Object(keywords) => {
            for (keyword, value) in keywords {
                match (keyword.as_str(), value.as_f64()) {
                    ("minimum" | "exclusiveMinimum", Some(bound)) if bound < -WIDEST as f64 => *value = json!(-WIDEST),
                    ("maximum" | "exclusiveMaximum", Some(bound)) if bound > WIDEST as f64 => *value = json!(WIDEST),
                    ("const" | "enum", _) => {}
                    _ => narrow_bounds(value),
                }
            }
        }
        _ => {}
    }
}

/// Lark's strings are JSON's, so no text can break out of one.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub(super) fn token(id: u32) -> String {
    format!("<[{id}]>")
}

pub(super) fn marker(marker: Marker) -> String {
    marker.id.map_or_else(|| literal(marker.spelling), token)
}

pub(super) fn any_of(expressions: impl IntoIterator<Item = String>) -> String {
    format!("({})", expressions.into_iter().collect::<Vec<_>>().join(" | "))
}
