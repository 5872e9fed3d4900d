use http::{HeaderMap, HeaderName, header};

/// The request header that carries the key.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// The response header that is `true` on a replay.
pub const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

/// The fields that a replay may repeat: no cookie, nothing about the first connection, and
/// nothing in `unstored`.
pub(crate) fn storable(fields: &HeaderMap, unstored: &[HeaderName]) -> HeaderMap {
    let of_connection: Vec<HeaderName> = (fields.get_all(header::CONNECTION).iter())
        .flat_map(|names| names.as_bytes().split(|&byte| byte == b','))
        .filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok())
        .collect();
    let mut kept = HeaderMap::new();
    for (name, value) in fields {
        if !is_never_stored(name) && !unstored.contains(name) && !of_connection.contains(name) {
            kept.append(name, value.clone());
        }
    }
    kept
}

fn is_never_stored(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "set-cookie"
            | "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authentication-info"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Whether `Content-Type`, without its parameters and in any case, passes `test`.
pub(crate) fn media_type_is(headers: &HeaderMap, test: impl FnOnce(&[u8]) -> bool) -> bool {
    (headers.get(header::CONTENT_TYPE))
        .and_then(|value| value.as_bytes().split(|&byte| byte == b';').next())
        .is_some_and(|media_type| test(&media_type.trim_ascii().to_ascii_lowercase()))
}
