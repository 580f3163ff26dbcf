//! Jinja as `transformers` sets it up for chat templates.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex::Regex;

use super::python_json::{Style, float};

/// Instructions for one prompt. A message takes a few hundred, and an endless loop uses them up in seconds.
const FUEL: u64 = 20_000_000;

/// Room for macros that walk a schema some 30 levels deep, within a thread's usual stack.
const RECURSION_LIMIT: usize = 200;

const INDENT_LIMIT: usize = 64;

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(RECURSION_LIMIT);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", to_json);
    environment.add_filter("string", to_string);
    // MiniJinja differs from Python on none and on strings, and templates tell kinds of content apart with these.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    environment
}

/// Gives a template the newlines that Jinja would, and turns `{% generation %}` blocks, which only mark text for
/// training, into blocks that MiniJinja knows.
pub(super) fn prepare(source: &str) -> String {
    static GENERATION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid"));
    GENERATION.replace_all(&source.replace("\r\n", "\n").replace('\r', "\n"), "${1}with${2}").into_owned()
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| invalid(format!("strftime_now: {error}")))
}

/// MiniJinja never prints an exponent.
fn to_string(value: &Value) -> String {
    let number = f64::try_from(value.clone()).ok().filter(|_| value.is_number() && !value.is_integer());
    number.map_or_else(|| value.to_string(), float)
}

fn to_json(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let indent = option("indent")?.map(|indent| match (indent.as_str(), indent.as_usize()) {
        (Some(text), _) => Ok(text.to_owned()),
        (_, Some(width @ ..=INDENT_LIMIT)) => Ok(" ".repeat(width)),
        _ => Err(invalid(format!("tojson: indent is {indent}, but must be from 0 to {INDENT_LIMIT}"))),
    });
    let indent = indent.transpose()?;
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (item_separator, key_separator) = match separators.as_deref() {
        Some([item, key]) => (item.as_str(), key.as_str()),
        Some(_) => return Err(invalid("tojson: separators must be two strings".into())),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let sort_keys = option("sort_keys")?.is_some_and(|flag| flag.is_true());
    let ensure_ascii = option("ensure_ascii")?.or(ensure_ascii).is_some_and(|flag| flag.is_true());
    options.assert_all_used()?;
    let json = serde_json::to_value(value).map_err(|error| invalid(format!("tojson: {error}")))?;
    Ok(Style { indent: indent.as_deref(), item_separator, key_separator, sort_keys, ensure_ascii }.dumps(&json))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
