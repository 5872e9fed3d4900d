//! The last write of an attempt that is over, which goes on in the background until it is made.

use crate::{Attempt, engine::Engine, machine};
use idem_store::{Bytes, Condition, StoreError, Update};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A cancelled claim can still be on its way, and land after its own release.
const LOOKS_FOR_LATE_CLAIM: u32 = 6;

pub(crate) enum Debt {
    GiveBack(Update),
    Exit(Update),
    Response(Update, Attempt),
}

impl Debt {
    /// Repeats the write until the store has settled it, or for as long as it can matter.
    pub(crate) async fn pay(self, engine: &Engine) {
        let (lease, retention) = (engine.settings.lease, engine.settings.retention);
        let (update, patience) = match &self {
            Self::GiveBack(update) | Self::Exit(update) => (update, lease),
            Self::Response(update, _) => (update, retention.max(lease)),
        };
        let (deadline, mut pause) = (Instant::now() + patience, FIRST_PAUSE);
        let (mut looks, mut missed) = (0..LOOKS_FOR_LATE_CLAIM, false);
        loop {
            let answer = if missed {
                update_if_landed(engine, update).await
            } else {
                engine.update(update).await
            };
            let settled = match (answer, &self) {
                (Ok(false), Self::GiveBack(_)) => {
                    missed = true;
                    Ok(looks.next().is_none() || Instant::now() >= deadline)
                }
                (Ok(false), Self::Response(_, attempt)) => {
                    let late = complete_late(engine, update, attempt).await;
                    if matches!(late, Ok(Late::Never)) {
                        attempt.lose_lease();
                    }
                    late.map(|late| !matches!(late, Late::NotYet))
                }
                (answer, _) => answer.map(|_| true),
            };
            match settled {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) if Instant::now() >= deadline => {
                    return tracing::error!(id = ?update.id, %error, "gave up on ending the claim");
                }
                Err(error) => tracing::debug!(id = ?update.id, %error, "cannot end the claim yet"),
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

/// Claims are cancelled most when the store is overloaded, so looking for one writes nothing.
async fn update_if_landed(engine: &Engine, update: &Update) -> Result<bool, StoreError> {
    let landed = engine.get(&update.id).await?.is_some_and(|it| update.condition.admits(&it));
    Ok(landed && engine.update(update).await?)
}

/// What becomes of a response that the store refused.
pub(crate) enum Late {
    Stored,
    /// The record has this response.
    Preceded(Bytes),
    /// A reconciler or an operator holds the claim, and may yet leave it.
    NotYet,
    Never,
}

/// Looking at an abandoned claim changes its owner. If whoever looked has left the claim as it
/// was, the attempt's response is still the only one that there will be.
pub(crate) async fn complete_late(
    engine: &Engine,
    refused: &Update,
    attempt: &Attempt,
) -> Result<Late, StoreError> {
    let found = engine.get(&refused.id).await?;
    if let Some(first) = machine::standing(attempt.generation(), found.as_ref()).flatten() {
        return Ok(Late::Preceded(first));
    }
    let Some(owner) = machine::examiner(attempt.generation(), attempt.number(), found) else {
        return Ok(Late::Never);
    };
    let update = Update::new(refused.id.clone(), Condition::Lapsed(owner), refused.change.clone());
    Ok(if engine.update(&update).await? { Late::Stored } else { Late::NotYet })
}
