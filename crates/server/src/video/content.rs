//! Sends a clip, or the part of it that a player asks for.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use axum::body::Body;
use axum::http::header::{ACCEPT_RANGES, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::stream;

use crate::error::ApiError;

const CHUNK_BYTES: u64 = 64 << 10;

pub async fn send(path: &Path, id: &str, request: &HeaderMap) -> io::Result<Response> {
    let file = tokio::fs::File::open(path).await?;
    let length = file.metadata().await?.len();
    let asked = request.get(RANGE).and_then(|header| range(header.to_str().ok()?, length));
    if asked.as_ref().is_some_and(Range::is_empty) {
        let error = ApiError::new(StatusCode::RANGE_NOT_SATISFIABLE, format!("the clip has only {length} bytes"));
        return Ok(([(CONTENT_RANGE, format!("bytes */{length}"))], error).into_response());
    }
    let status = if asked.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let part = asked.as_ref().map(|part| [(CONTENT_RANGE, format!("bytes {}-{}/{length}", part.start, part.end - 1))]);
    let bytes = asked.unwrap_or(0..length);
    let headers = [
        (CONTENT_TYPE, "video/mp4".into()),
        (CONTENT_LENGTH, (bytes.end - bytes.start).to_string()),
        (CONTENT_DISPOSITION, format!("inline; filename=\"{id}.mp4\"")),
        (ACCEPT_RANGES, "bytes".into()),
    ];
    Ok((status, part, headers, body(file.into_std().await, bytes)).into_response())
}

/// The bytes of a file that a `Range` header names. HTTP lets a server pass over any header but one plain range.
fn range(header: &str, length: u64) -> Option<Range<u64>> {
    let header = header.to_ascii_lowercase();
    Some(match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", count) => length.saturating_sub(count.parse().ok()?)..length,
        (first, "") => first.parse().ok()?..length,
        (first, last) => first.parse().ok()?..length.min(last.parse::<u64>().ok()?.saturating_add(1)),
    })
}

fn body(file: File, bytes: Range<u64>) -> Body {
    Body::from_stream(stream::try_unfold((file, bytes), |(mut file, bytes)| async move {
        let read = move || {
            let mut chunk = vec![0; CHUNK_BYTES.min(bytes.end - bytes.start) as usize];
            file.seek(SeekFrom::Start(bytes.start))?;
            file.read_exact(&mut chunk)?;
            let rest = bytes.start + chunk.len() as u64..bytes.end;
            io::Result::Ok((!chunk.is_empty()).then_some((chunk, (file, rest))))
        };
        tokio::task::spawn_blocking(read).await?
    }))
}
