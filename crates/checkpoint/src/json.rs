//! Walks JSON objects of half a million entries without building them in memory.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// A string that borrows from the input unless it holds escapes.
#[derive(Deserialize)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// Calls `visit` with each key of the object in `json` and the source text of its value.
///
/// The outer error is the parser's; the inner one is the first that `visit` returned.
pub(crate) fn for_each_entry<'a, E>(
    json: &'a str,
    mut visit: impl FnMut(&str, &'a str) -> Result<(), E>,
) -> serde_json::Result<Result<(), E>> {
    let mut outcome = Ok(());
    let mut parser = serde_json::Deserializer::from_str(json);
    parser.deserialize_map(Entries(|key: &str, value| {
        if outcome.is_ok() {
            outcome = visit(key, value);
        }
    }))?;
    parser.end()?;
    Ok(outcome)
}

struct Entries<F>(F);

impl<'a, F: FnMut(&str, &'a str)> Visitor<'a> for Entries<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((key, value)) = map.next_entry::<Text, &RawValue>()? {
            self.0(&key.0, value.get());
        }
        Ok(())
    }
}
