//! Runs the Lua scripts, and loads them again when a server has lost them.

use crate::{
    error::{reply_error, server_code},
    link::Link,
};
use idem_store::StoreError;
use redis::{Cmd, Value};
use std::sync::LazyLock;

pub(crate) static READ: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("read.lua")));
pub(crate) static UPDATE: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("update.lua")));

/// The driver's own `Script` picks its connection and loads on every node. This one goes through
/// [`Link`], so that it is batched and confirmed like any command.
pub(crate) struct Script {
    source: &'static str,
    sha1: String,
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, sha1: redis::Script::new(source).get_hash().to_owned() }
    }

    pub(crate) async fn run(
        &self,
        link: &Link,
        key: &str,
        confirm: bool,
        arguments: impl Fn(&mut Cmd),
    ) -> Result<Value, StoreError> {
        let call = |verb, script: &str| {
            let mut command = redis::cmd(verb);
            arguments(command.arg(script).arg(1).arg(key));
            link.send(key, command, confirm)
        };
        let mut reply = call("EVALSHA", &self.sha1).await?;
        if server_code(&reply) == Some("NOSCRIPT") {
            reply = call("EVAL", self.source).await?;
        }
        match reply {
            Value::ServerError(_) => Err(reply_error(reply)),
            reply => Ok(reply),
        }
    }
}
