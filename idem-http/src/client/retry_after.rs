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

#[cfg(test)]
mod tests {
    use super::*;
    use httpdate::fmt_http_date;
    use proptest::{prelude::*, test_runner::RngSeed};

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn wait(value: &str, date: Option<u64>, now: u64) -> Option<u64> {
        let mut headers = HeaderMap::from_iter([(header::RETRY_AFTER, value.parse().unwrap())]);
        headers.extend(date.map(|date| (header::DATE, fmt_http_date(at(date)).parse().unwrap())));
        parse(&headers, at(now)).map(|wait| wait.as_secs())
    }

    #[test]
    fn a_number_too_large_to_hold_is_the_longest_wait() {
        assert_eq!(wait(&"9".repeat(40), None, 0), Some(u64::MAX));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn seconds_are_taken_as_they_are(seconds: u64) {
            prop_assert_eq!(wait(&format!(" {seconds} "), None, 0), Some(seconds));
        }

        #[test]
        fn a_date_counts_from_the_servers_time_or_else_from_ours(times: [u32; 3]) {
            let [then, server, now] = times.map(u64::from);
            let date = fmt_http_date(at(then));
            prop_assert_eq!(wait(&date, Some(server), now), Some(then.saturating_sub(server)));
            prop_assert_eq!(wait(&date, None, now), Some(then.saturating_sub(now)));
        }

        #[test]
        fn anything_else_is_ignored(value in "|[0-9]{0,3}[-+.,:a-z][ -~]{0,30}") {
            prop_assert_eq!(wait(&value, None, 0), None);
        }
    }
}
