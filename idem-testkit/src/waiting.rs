//! Time and cancellation, in forms that hold on an overloaded machine.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};
use tokio::time::{Instant, sleep, timeout};

/// A lease or retention that outlasts any rule, and lets the rule's records expire soon after.
pub(crate) const LONG: Duration = Duration::from_secs(300);
/// The shortest time that a store has to count.
pub(crate) const BLINK: Duration = Duration::from_millis(1);
/// How long a rule waits for something that should happen at once.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Returns once a store that counts milliseconds has seen `time` pass.
pub(crate) async fn outlast(time: Duration) {
    sleep(time + 2 * BLINK).await;
}

/// Paces a loop that polls, and fails the rule when it has gone on for too long.
pub(crate) struct Polling {
    awaited: &'static str,
    deadline: Instant,
    pause: Duration,
}

impl Polling {
    pub(crate) fn until(awaited: &'static str) -> Self {
        Self { awaited, deadline: Instant::now() + PATIENCE, pause: BLINK }
    }

    pub(crate) async fn pause(&mut self) {
        assert!(Instant::now() < self.deadline, "waited {PATIENCE:?} until {}", self.awaited);
        // Callers that conflicted with each other must not come back in step.
        sleep(self.pause.mul_f64(rand::random_range(0.5..1.5))).await;
        self.pause = (self.pause * 2).min(Duration::from_millis(100));
    }
}

/// Fails the rule if the future, which has nothing to wait for, does not end.
pub(crate) async fn promptly<T>(awaited: &str, future: impl Future<Output = T>) -> T {
    let output = timeout(PATIENCE, future).await;
    output.unwrap_or_else(|_| panic!("waited {PATIENCE:?} until {awaited}"))
}

/// Drops the future at the given point, unless it ends first. Each wait is two points: as it
/// starts, when the request is on its way, and as it ends, when the reply is there but unread.
pub(crate) async fn cancel_at<T>(point: u32, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut reached) = (pin!(future), 0);
    poll_fn(|context| {
        if reached > point {
            return Poll::Ready(None);
        }
        match future.as_mut().poll(context) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending if reached == point => Poll::Ready(None),
            Poll::Pending => {
                reached += 2;
                Poll::Pending
            }
        }
    })
    .await
}
