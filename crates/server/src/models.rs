//! `/v1/models`, in the shape of whoever asks.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::Response;
use serde_json::{Value, json};

use crate::Shared;
use crate::body::json_reply;
use crate::error::{ApiError, Dialect, Result};
use crate::routes::dialect;

pub async fn list(State(shared): State<Arc<Shared>>, uri: Uri, headers: HeaderMap) -> Response {
    let dialect = dialect(uri.path(), &headers);
    let data = describe_all(&shared, dialect);
    let [first, last] = [data.first(), data.last()].map(|model| model.map(|model| &model["id"]));
    json_reply(&match dialect {
        Dialect::OpenAi => json!({"object": "list", "data": data}),
        Dialect::Anthropic => json!({"data": data, "has_more": false, "first_id": first, "last_id": last}),
    })
}

pub async fn one(
    State(shared): State<Arc<Shared>>,
    name: Result<Path<String>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response> {
    let Path(name) = name.map_err(ApiError::invalid)?;
    let model = describe_all(&shared, dialect(uri.path(), &headers)).into_iter().find(|model| model["id"] == name);
    model.as_ref().map(json_reply).ok_or_else(|| {
        let message = format!("there is no model {name:?}; /v1/models lists those that are served");
        ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
    })
}

fn describe_all(shared: &Shared, dialect: Dialect) -> Vec<Value> {
    let text = shared.text.iter().map(|model| {
        let mut described = describe(&model.name, Some(model.context()), dialect);
        if model.language.lens.is_ok() {
            described["input_modalities"] = json!(["text", "image"]);
        }
        described
    });
    text.chain(shared.video.iter().map(|videos| describe(&videos.jobs.model.name, None, dialect))).collect()
}

/// The start of 1970 stands for a date of release that is not known.
fn describe(name: &str, context: Option<usize>, dialect: Dialect) -> Value {
    match dialect {
        Dialect::OpenAi => {
            json!({"id": name, "object": "model", "created": 0, "owned_by": "dipper", "context_length": context})
        }
        Dialect::Anthropic => json!({
            "id": name, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active", "max_input_tokens": context, "max_tokens": context,
        }),
    }
}
