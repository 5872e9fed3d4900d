//! Builds the response that an operator gives to `resolve`.

use crate::{arguments::Resolution, failure::Failure, stored::Encoded};
use idem_core::{Idempotency, IdempotencyStore, Response};
use idem_http::{
    Body, StoredResponse,
    http::{self, HeaderName, HeaderValue, header::CONTENT_LENGTH},
};
use std::{
    fs::File,
    io::{self, Read},
};

/// `None` for `--release`.
pub async fn response(
    idem: &Idempotency<impl IdempotencyStore>,
    resolution: &Resolution,
) -> Result<Option<Encoded>, Failure> {
    let max_bytes = idem.max_response_bytes();
    if let Some(argument) = &resolution.complete_json {
        return json(&read(argument, max_bytes)?).map(Some);
    }
    let Some(status) = resolution.complete_http else { return Ok(None) };
    let body = resolution.body.as_deref().map_or(Ok(Vec::new()), |body| read(body, max_bytes))?;
    let mut response = http::Response::builder().status(status);
    for line in &resolution.header {
        let (name, value) = header(line).ok_or_else(|| {
            Failure::usage("write each header as 'Name: value', with no control character")
        })?;
        // The server counts the body itself, and a wrong length would break every replay.
        if name != CONTENT_LENGTH {
            response = response.header(name, value);
        }
    }
    let response = response.body(Body::from(body)).map_err(Failure::usage)?;
    let stored = StoredResponse::new(idem, response).await?;
    let mut encoded = Vec::new();
    stored.encode(&mut encoded).map_err(Failure::usage)?;
    crate::stored::replay(stored).ok_or_else(|| too_large(max_bytes))?;
    Ok(Some(Encoded(encoded.into())))
}

/// Keeps the text as it is: parsing it would round long numbers.
fn json(text: &[u8]) -> Result<Encoded, Failure> {
    let invalid = |cause: String| Failure::usage(format!("the response is not JSON: {cause}"));
    let text = str::from_utf8(text).map_err(|error| invalid(error.to_string()))?;
    let text = text.trim_start_matches('\u{feff}').trim_ascii();
    serde_json::from_str::<serde::de::IgnoredAny>(text)
        .map_err(|error| invalid(error.to_string()))?;
    Ok(Encoded(text.to_owned().into()))
}

fn header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, HeaderValue::from_bytes(value.trim().as_bytes()).ok()?))
}

/// The text itself, or after an `@` a file or standard input.
fn read(argument: &str, max_bytes: usize) -> Result<Vec<u8>, Failure> {
    let (mut bytes, enough) = (Vec::new(), max_bytes as u64 + 1);
    let read = match argument.strip_prefix('@') {
        None => argument.as_bytes().read_to_end(&mut bytes),
        Some("-") => io::stdin().take(enough).read_to_end(&mut bytes),
        Some(path) => File::open(path).and_then(|file| file.take(enough).read_to_end(&mut bytes)),
    };
    read.map_err(|error| Failure::usage(format!("cannot read {argument:?}: {error}")))?;
    if bytes.len() > max_bytes { Err(too_large(max_bytes)) } else { Ok(bytes) }
}

fn too_large(max_bytes: usize) -> Failure {
    Failure::usage(format!("the response is over the limit of {max_bytes} bytes"))
}
