//! Takes a parameter's JSON Schema apart by type, for formats that write strings bare and other values as JSON.

use serde_json::{Map, Value};

/// The most alternatives and references that one parameter may go through.
const MOST_STEPS: usize = 256;

/// A JSON type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    String,
    Number,
    Boolean,
    Null,
    Object,
    Array,
}

impl Kind {
    const ALL: [Self; 6] = [Self::String, Self::Number, Self::Boolean, Self::Null, Self::Object, Self::Array];

    pub(crate) fn name(self) -> &'static str {
        ["string", "number", "boolean", "null", "object", "array"][self as usize]
    }

    /// That of a valid JSON text.
    pub(crate) fn of_text(json: &str) -> Self {
        match json.as_bytes().first() {
            Some(b'"') => Self::String,
            Some(b'{') => Self::Object,
            Some(b'[') => Self::Array,
            Some(b't' | b'f') => Self::Boolean,
            Some(b'n') => Self::Null,
            _ => Self::Number,
        }
    }
}

/// The values of one type that a schema allows.
#[derive(Debug)]
pub(crate) struct Form {
    pub kind: Kind,
    /// A schema with that one `type`.
    pub schema: Map<String, Value>,
}

/// The forms of `schema`, whose references point into `root`. None if it cannot be taken apart.
pub(crate) fn forms(schema: &Value, root: &Value) -> Option<Vec<Form>> {
    let (mut forms, mut pending) = (Vec::new(), vec![schema.as_object().cloned().unwrap_or_default()]);
    for _ in 0..MOST_STEPS {
        let Some(mut schema) = pending.pop() else { return Some(forms) };
        let branches = if let Some(reference) = schema.shift_remove("$ref") {
            vec![root.pointer(reference.as_str()?.strip_prefix('#')?)?.clone()]
        } else if let Some(Value::Array(branches)) = schema.shift_remove("anyOf") {
            branches
        } else if ["oneOf", "allOf", "not"].iter().any(|keyword| schema.contains_key(*keyword)) {
            return None;
        } else {
            forms.extend(by_type(&schema));
            continue;
        };
        for branch in branches {
            let mut merged = schema.clone();
            for (keyword, value) in branch.as_object()? {
                let earlier = merged.insert(keyword.clone(), value.clone());
                if earlier.is_some_and(|earlier| earlier != *value) && !is_annotation(keyword) {
                    return None;
                }
            }
            pending.push(merged);
        }
    }
    None
}

/// Whether a keyword describes values without limiting them.
pub(crate) fn is_annotation(keyword: &str) -> bool {
    ["title", "description", "default", "examples", "deprecated", "$comment", "$schema"].contains(&keyword)
}

/// The values that a schema lists, if it does.
pub(crate) fn listed(schema: &Map<String, Value>) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| Some(schema.get("enum")?.as_array()?))
}

fn by_type(schema: &Map<String, Value>) -> impl Iterator<Item = Form> {
    let allows = |name: &str| match schema.get("type") {
        Some(Value::Array(names)) => names.iter().any(|other| other == name),
        Some(other) => other == name,
        None => true,
    };
    Kind::ALL.into_iter().filter_map(move |kind| {
        let is_listed =
            listed(schema).is_none_or(|values| values.iter().any(|value| Kind::of_text(&value.to_string()) == kind));
        let name = if kind == Kind::Number && !allows("number") { "integer" } else { kind.name() };
        (is_listed && allows(name)).then(|| {
            let mut schema = schema.clone();
            schema.insert("type".into(), name.into());
            Form { kind, schema }
        })
    })
}
