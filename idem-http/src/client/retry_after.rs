use http::{HeaderMap, header};
use std::time::{Duration, SystemTime};

/// How long `Retry-After` says to wait, given in seconds or as a date.
pub(super) fn parse(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim_ascii());
    let value = text(header::RETRY_AFTER)?;
    if !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(value.parse().map_or(Duration::MAX, Duration::from_secs));
    }
    // The date is by the server's clock, so it is compared with the server's own time.
    let sent = text(header::DATE).and_then(|date| httpdate::parse_http_date(date).ok());
    let date = httpdate::parse_http_date(value).ok()?;
    Some(date.duration_since(sent.unwrap_or(now)).unwrap_or_default())
}
