//! Waits until writes have reached replicas or the disk.

use crate::{
    error::{reply_error, unavailable},
    value::millis,
};
use idem_store::StoreError;
use redis::{Cmd, Value};
use std::time::Duration;

/// Who must have a write before it is reported.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Confirmation {
    pub(crate) replicas: u8,
    pub(crate) disk: bool,
}

impl Confirmation {
    pub(crate) fn is_wanted(self) -> bool {
        self.disk || self.replicas > 0
    }

    /// It has to share a pipeline with the writes: on a new connection it would pass at once.
    pub(crate) fn command(self, timeout: Duration) -> Cmd {
        let mut command = redis::cmd(if self.disk { "WAITAOF" } else { "WAIT" });
        // Half, so that the server's count arrives before we give up on the connection.
        command.arg(self.disk.then_some(1)).arg(self.replicas).arg(millis(timeout / 2).max(1));
        command
    }

    pub(crate) fn check(self, reply: Value) -> Result<(), StoreError> {
        let (synced, replicas) = match (&reply, reply.as_sequence()) {
            (Value::Int(replicas), _) => (!self.disk, *replicas),
            (_, Some([Value::Int(local), Value::Int(replicas)])) => (*local > 0, *replicas),
            _ => return Err(reply_error(reply)),
        };
        if !synced {
            return Err(unavailable("Redis did not sync the write to its disk in time"));
        }
        if replicas < self.replicas.into() {
            let wanted = self.replicas;
            let message =
                format!("{replicas} of {wanted} Redis replicas confirmed the write in time");
            return Err(unavailable(message));
        }
        Ok(())
    }
}
