//! Turns the driver's errors into ones that name the cause and the way out.

use idem_store::{StoreError, StoreErrorKind};
use redis::{ErrorKind, RedisError, Value};
use std::borrow::Cow;

pub(crate) const READ_ONLY: &str = "the Redis server is a read-only replica; connect to the master, or use a redis+sentinel:// URL";
pub(crate) const CLUSTER_NODE: &str =
    "the Redis server is a cluster node; use a redis+cluster:// URL";

pub(crate) fn misconfigured(message: impl Into<Cow<'static, str>>) -> StoreError {
    StoreError::new(StoreErrorKind::Misconfigured, message)
}

pub(crate) fn unreadable() -> StoreError {
    let message = "the Redis record is damaged, has lost its expiry or has a newer format; \
        upgrade idem, and keep other writers away from its key prefix";
    StoreError::new(StoreErrorKind::Unreadable, message)
}

pub(crate) fn unavailable(message: impl Into<Cow<'static, str>>) -> StoreError {
    StoreError::new(StoreErrorKind::Unavailable, message)
}

pub(crate) fn timed_out() -> StoreError {
    unavailable("Redis did not answer in time")
}

pub(crate) fn server_code(reply: &Value) -> Option<&str> {
    match reply {
        Value::ServerError(error) => Some(error.code()),
        _ => None,
    }
}

/// The error for a reply that was not the one expected. It never quotes data.
pub(crate) fn reply_error(reply: Value) -> StoreError {
    match reply {
        Value::ServerError(error) => driver_error(error.into()),
        _ => unavailable("Redis gave a reply of an unexpected type"),
    }
}

pub(crate) fn driver_error(error: RedisError) -> StoreError {
    let text = error.to_string();
    // A server that does not know a command echoes its arguments: a password, or a response.
    if let Some((cause, _)) = text.split_once(", with args") {
        return misconfigured(format!("the Redis server lacks a command that idem needs: {cause}"));
    }
    // On connecting, a cluster client passes on a node's refusal as text only.
    let says = |code| error.code() == Some(code) || error.is_io_error() && text.contains(code);
    let known = if error.kind() == ErrorKind::AuthenticationFailed
        || ["NOAUTH", "WRONGPASS", "AuthenticationFailed"].into_iter().any(says)
    {
        misconfigured("Redis refused the login; check the user name and password")
    } else if says("NOPERM") || text.contains("ACL failure") || text.contains("can't run this") {
        misconfigured(format!("the Redis user lacks a permission that idem needs: {text}"))
    } else if says("READONLY") {
        misconfigured(READ_ONLY)
    } else if says("WRONGTYPE") {
        unreadable()
    } else if says("OOM") {
        StoreError::new(StoreErrorKind::Full, "Redis is out of memory; raise `maxmemory`")
    } else if error.kind() == ErrorKind::InvalidClientConfig {
        misconfigured(format!("the Redis URL or client settings are wrong: {text}"))
    } else if text.contains("invalid peer certificate") {
        misconfigured(format!("the Redis server's certificate is not trusted: {text}"))
    } else if text.contains("cluster support disabled") {
        misconfigured("the Redis server is not a cluster node; use a redis:// URL")
    } else if text.contains("DB index is out of range") {
        misconfigured("the Redis server has no database of that number; check the URL")
    } else if error.kind() == ErrorKind::MasterNameNotFoundBySentinel {
        unavailable("no sentinel knows a live master of that name; check the name in the URL")
    } else {
        unavailable(format!("Redis is unavailable: {text}"))
    };
    known.with_source(error)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::error::Error;

    #[test]
    fn arguments_that_the_server_echoes_stay_out_of_the_error() {
        let reply = b"-ERR unknown command 'SET', with args beginning with: 'k' 'card 4242'\r\n";
        let error = reply_error(redis::parse_redis_value(reply).unwrap());
        assert!(error.to_string().ends_with("unknown command 'SET'"), "{error}");
        assert!(error.source().is_none());
    }
}
