//! What makes two HTTP requests the same. Stored records depend on every detail here.

use crate::headers::media_type_is;
use axum::extract::OriginalUri;
use http::{HeaderMap, header::CONTENT_TYPE, request::Parts};
use idem_core::{Fingerprint, Fingerprinter, LeftOut};
use memchr::memmem;

pub(crate) fn of(request: &Parts, body: &[u8], left_out: &LeftOut) -> Fingerprint {
    // A nested router has cut its prefix off `uri`.
    let uri = request.extensions.get::<OriginalUri>().map_or(&request.uri, |original| &original.0);
    let target = Fingerprinter::new("idem.http.1")
        .bytes(request.method.as_str())
        .bytes(uri.path())
        .bytes(uri.query().unwrap_or_default());
    if media_type_is(&request.headers, |it| it == b"application/json" || it.ends_with(b"+json")) {
        target.json_text(body, left_out).finish()
    } else if let Some(boundary) = boundary(&request.headers) {
        multipart(target.bytes("multipart"), body, boundary).finish()
    } else {
        target.bytes(body).finish()
    }
}

fn boundary(headers: &HeaderMap) -> Option<&[u8]> {
    if !media_type_is(headers, |media_type| media_type.starts_with(b"multipart/")) {
        return None;
    }
    // RFC 2046 allows neither a semicolon nor a quote in a boundary.
    headers.get(CONTENT_TYPE)?.as_bytes().split(|&byte| byte == b';').find_map(|parameter| {
        let (name, value) = parameter.split_at(memchr::memchr(b'=', parameter)?);
        let value = value[1..].trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        let is_boundary = name.trim_ascii().eq_ignore_ascii_case(b"boundary");
        Some(unquoted.unwrap_or(value)).filter(|value| is_boundary && !value.is_empty())
    })
}

/// Adds what stands between the delimiters. A multipart parser would skip bytes that the
/// handler's own parser may read, and two different requests could then pass for one.
fn multipart(mut parts: Fingerprinter, mut body: &[u8], boundary: &[u8]) -> Fingerprinter {
    let delimiter = [b"\r\n--", boundary].concat();
    if let Some(rest) = body.strip_prefix(&delimiter[2..]) {
        (parts, body) = (parts.bytes(b""), rest);
    }
    let finder = memmem::Finder::new(&delimiter);
    while let Some(end) = finder.find(body) {
        (parts, body) = (parts.bytes(&body[..end]), &body[end + delimiter.len()..]);
    }
    // Clients differ on whether a line break follows the closing delimiter.
    parts.bytes(if body == b"--\r\n" { b"--" } else { body })
}
