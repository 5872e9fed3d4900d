//! `resolve`. The engine decides whether a claim can be taken; this reports what came of it.

use crate::{
    arguments::Resolution,
    compose,
    failure::{Exit, Failure},
    report::Report,
    store::{Backend, Store},
    stored::Encoded,
};
use idem_core::{Id, Idempotency, Status};
use serde_json::json;
use std::sync::Arc;

type Engine = Idempotency<Arc<dyn Backend>>;

pub async fn resolve(resolution: &Resolution, store: &Store) -> Result<Report, Failure> {
    let idem = Idempotency::new(store.backend.clone()).without_sweeper().configure(|settings| {
        let settings = settings.store_timeout(store.timeout);
        resolution.retention.map_or(settings, |retention| settings.retention(retention))
    })?;
    let (id, response) = (resolution.name.id()?, compose::response(&idem, resolution).await?);
    let outcome = take_and_end(&idem, &id, response, store).await;
    // After a failure, the claim is being given back.
    let _ = tokio::time::timeout(store.timeout, idem.drain()).await;
    outcome
}

/// Completes the claim with `response`, or frees it if there is none.
async fn take_and_end(
    idem: &Engine,
    id: &Id,
    response: Option<Encoded>,
    store: &Store,
) -> Result<Report, Failure> {
    let Some(lease) = idem.take_abandoned(id).await? else {
        return Err(match store.call(store.backend.get(id)).await?.map(|record| record.status()) {
            None => Failure::not_found(),
            Some(Status::Done) => already_done(),
            Some(_) => Failure::new(Exit::NotAbandoned, "the claim is already released"),
        });
    };
    let Some(response) = response else {
        lease.free().await?;
        let text = "Released. The next retry runs, from the checkpoint if there is one.";
        return Ok(Report::new(text, json!({ "resolved": "released" })));
    };
    // `complete` hides a store's failure and goes on in the background, which ends with us.
    lease.complete(response.clone()).await?;
    let _ = tokio::time::timeout(store.timeout, idem.drain()).await;
    match idem.response::<Encoded>(id).await? {
        Some(stored) if stored == response => {
            let text = "Completed. Retries get this response.";
            Ok(Report::new(text, json!({ "resolved": "completed" })))
        }
        Some(_) => Err(already_done()),
        None => Err(Failure::new(
            Exit::Unavailable,
            "the store has not taken the response; see `idem show`, and try again",
        )),
    }
}

fn already_done() -> Failure {
    Failure::new(Exit::NotAbandoned, "the key already has a response, which stands")
}
