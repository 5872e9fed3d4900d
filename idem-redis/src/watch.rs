//! Notices what changes behind a connection that stays open.

use std::{sync::Arc, time::Duration};

/// Runs `look` once a second for as long as anybody else holds `subject`.
pub(crate) fn every_second<T: Send + Sync + 'static, F: Future<Output = ()> + Send + 'static>(
    subject: &Arc<T>,
    look: fn(Arc<T>) -> F,
) {
    let subject = Arc::downgrade(subject);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let Some(subject) = subject.upgrade() else { return };
            look(subject).await;
        }
    });
}
