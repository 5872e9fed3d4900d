use futures_util::future::BoxFuture;
use std::{
    pin::Pin,
    task::{Context, Poll},
};
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

/// Runs a future in its caller's task, and finishes it in a task of its own if the caller goes
/// away. So only a client that hangs up costs a spawn.
pub(crate) struct DetachOnDrop<'a, T: Send + 'static> {
    future: Option<BoxFuture<'static, T>>,
    limit: Option<(&'a TaskTracker, usize)>,
}

impl<'a, T: Send> DetachOnDrop<'a, T> {
    pub(crate) fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self { future: Some(Box::pin(future)), limit: None }
    }

    /// Counts its task among `tasks`, and is cancelled instead if there are `max` already.
    pub(crate) fn among(mut self, tasks: &'a TaskTracker, max: usize) -> Self {
        self.limit = Some((tasks, max));
        self
    }
}

impl<T: Send> Future for DetachOnDrop<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out for the poll, so that a future that panics is not spawned.
        let Some(mut future) = self.future.take() else { return Poll::Pending };
        let polled = future.as_mut().poll(cx);
        if polled.is_pending() {
            self.future = Some(future);
        }
        polled
    }
}

impl<T: Send> Drop for DetachOnDrop<'_, T> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take()
            && let Ok(runtime) = Handle::try_current()
        {
            let future = future.in_current_span();
            match self.limit {
                None => drop(runtime.spawn(future)),
                Some((tasks, max)) if tasks.len() < max => drop(tasks.spawn_on(future, &runtime)),
                Some(_) => {}
            }
        }
    }
}
