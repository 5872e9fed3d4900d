//! Sends the commands that are waiting as one pipeline. There is no timer, so a lone caller waits
//! for nothing. A pipeline shares one timeout, one trip through the driver and one `WAIT`.

use crate::{
    confirm::Confirmation,
    error::{driver_error, unavailable},
    node::Node,
};
use futures_lite::future::yield_now;
use futures_util::{StreamExt, stream};
use idem_store::StoreError;
use redis::{Arg, Cmd, Pipeline, Value, aio::ConnectionManager};
use std::{sync::Arc, time::Duration};
use tokio::sync::{mpsc, oneshot};

const MAX_QUEUED: usize = 1024;
const MAX_BATCH_BYTES: usize = 1 << 20;
/// A smaller batch is not worth splitting.
const MIN_SHARE: usize = 32;

/// The one master that takes every command.
pub(crate) enum Master {
    Own(Arc<Node>),
    Shared(ConnectionManager),
}

pub(crate) struct Batcher(mpsc::Sender<Call>);

struct Call {
    command: Cmd,
    caller: Caller,
}

struct Caller {
    confirm: bool,
    reply: oneshot::Sender<Result<Value, StoreError>>,
}

impl Batcher {
    /// The task ends when the batcher is dropped.
    pub(crate) fn spawn(master: Master, confirmation: Confirmation, timeout: Duration) -> Self {
        let (sender, queue) = mpsc::channel(MAX_QUEUED);
        // With two, the server works on one while the callers of the other go on; more would only
        // be smaller. A `WAIT` blocks the connection, and a second batch would time out behind it.
        let in_flight = if confirmation.is_wanted() { 1 } else { 2 };
        tokio::spawn(async move {
            let next = |(mut queue, last_size): (mpsc::Receiver<Call>, usize)| async move {
                let first = queue.recv().await?;
                if queue.len() < MIN_SHARE {
                    // Callers that one reply has woken come together, and should share a batch.
                    // tokio's own yield would first poll for I/O, which costs a tenth of the rate.
                    yield_now().await;
                }
                // A batch that took every caller would leave either side idle while the other works.
                let share = (1 + queue.len() + last_size).div_ceil(in_flight).max(MIN_SHARE);
                let batch = Batch::gather(first, &mut queue, share);
                let size = batch.callers.len();
                Some((batch, (queue, size)))
            };
            let batches = stream::unfold((queue, 0), next);
            let send = |batch: Batch| batch.send(&master, confirmation, timeout);
            batches.for_each_concurrent(in_flight, send).await;
        });
        Self(sender)
    }

    pub(crate) async fn send(&self, command: Cmd, confirm: bool) -> Result<Value, StoreError> {
        let (reply, replied) = oneshot::channel();
        let call = Call { command, caller: Caller { confirm, reply } };
        self.0.send(call).await.map_err(|_| stopped())?;
        replied.await.map_err(|_| stopped())?
    }
}

fn stopped() -> StoreError {
    unavailable("the Redis store has stopped; keep alive the runtime that it connected on")
}

struct Batch {
    pipeline: Pipeline,
    callers: Vec<Caller>,
}

impl Batch {
    fn gather(first: Call, queue: &mut mpsc::Receiver<Call>, max_commands: usize) -> Self {
        let count = (queue.len() + 1).min(max_commands);
        let (mut pipeline, mut callers) =
            (Pipeline::with_capacity(count), Vec::with_capacity(count));
        let waiting = std::iter::from_fn(|| queue.try_recv().ok());
        let mut bytes = 0;
        for Call { command, caller } in std::iter::once(first).chain(waiting) {
            // A caller that gave up may have undone its claim already.
            if caller.reply.is_closed() {
                continue;
            }
            bytes += size(&command);
            pipeline.add_command(command);
            callers.push(caller);
            if callers.len() == max_commands || bytes >= MAX_BATCH_BYTES {
                break;
            }
        }
        Self { pipeline, callers }
    }

    async fn send(mut self, master: &Master, confirmation: Confirmation, timeout: Duration) {
        if self.callers.is_empty() {
            return;
        }
        if self.callers.iter().any(|caller| caller.confirm) {
            self.pipeline.add_command(confirmation.command(timeout));
        }
        let replies = match master {
            Master::Own(node) => node.exchange(&self.pipeline).await,
            Master::Shared(manager) => (manager.clone())
                .send_packed_commands(&self.pipeline, 0, self.pipeline.len())
                .await
                .map_err(driver_error),
        };
        match replies {
            Ok(mut replies) => {
                let waited = replies.pop_if(|_| self.pipeline.len() > self.callers.len());
                let confirmed = waited.map_or(Ok(()), |reply| confirmation.check(reply));
                for (caller, reply) in self.callers.into_iter().zip(replies) {
                    let refused = matches!(reply, Value::ServerError(_));
                    let result =
                        if caller.confirm && !refused { confirmed.clone() } else { Ok(()) };
                    let _ = caller.reply.send(result.map(|()| reply));
                }
            }
            Err(error) => {
                for caller in self.callers {
                    let _ = caller.reply.send(Err(error.clone()));
                }
            }
        }
    }
}

fn size(command: &Cmd) -> usize {
    command.args_iter().map(|arg| if let Arg::Simple(bytes) = arg { bytes.len() } else { 0 }).sum()
}
