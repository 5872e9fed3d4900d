use crate::{Error, Fingerprinter, Response, Ticket, response, telemetry};
use idem_store::{Bytes, Fingerprint, Id, Record, State, Token};
use std::{fmt, sync::Arc};
use tokio::sync::SetOnce;

/// What the work may know about the claim that it runs under. Cheap to clone.
#[derive(Clone)]
pub struct Attempt(Arc<Inner>);

struct Inner {
    id: Id,
    fingerprint: Fingerprint,
    generation: Token,
    number: u32,
    checkpoint: Option<Bytes>,
    lost: SetOnce<()>,
}

impl Attempt {
    pub(crate) fn new(id: Id, record: Record) -> Self {
        let Record { fingerprint, generation, attempt: number, state, .. } = record;
        let checkpoint = match state {
            State::Claimed { checkpoint, .. } => checkpoint,
            State::Done(_) => None,
        };
        Self(Arc::new(Inner {
            id,
            fingerprint,
            generation,
            number,
            checkpoint,
            lost: SetOnce::new(),
        }))
    }

    /// The scope and key.
    pub fn id(&self) -> &Id {
        &self.0.id
    }

    /// 1 for the first attempt, and one more for each retry that took the claim over.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// The idempotency key to pass to a provider, shaped as a UUID. It is a hash of the scope,
    /// key, fingerprint and `label`, and is the same in every attempt and every version.
    /// Give each outside call its own label.
    pub fn key_for(&self, label: &str) -> String {
        let Fingerprint(hash) = Fingerprinter::in_domain("idem.provider-key.1")
            .bytes(self.0.id.scope())
            .bytes(self.0.id.key())
            .bytes(self.0.fingerprint.0)
            .bytes(label)
            .finish();
        // Version 4 is the one that every provider's validation accepts.
        uuid::Builder::from_random_bytes(std::array::from_fn(|i| hash[i])).into_uuid().to_string()
    }

    /// The checkpoint that this attempt resumes from, if an earlier one left any. The attempt's
    /// own checkpoints do not change it.
    pub fn last_checkpoint<C: Response>(&self) -> Result<Option<C>, Error> {
        self.0.checkpoint.clone().map(response::decode).transpose()
    }

    /// Whether an earlier attempt left a checkpoint.
    pub fn resumes(&self) -> bool {
        self.0.checkpoint.is_some()
    }

    /// A ticket with which any process can complete this use of the key, once the claim is
    /// committed. Before that, no other process can tell it from an expired ticket.
    pub fn ticket(&self) -> Ticket {
        Ticket { id: self.0.id.clone(), generation: self.0.generation }
    }

    /// Returns when the lease is lost: the claim was taken over or resolved, or could not be
    /// renewed in time. Work can race this against steps that it has not started yet.
    pub async fn lease_lost(&self) {
        self.0.lost.wait().await;
    }

    pub(crate) fn lose_lease(&self) {
        if self.0.lost.set(()).is_ok() {
            telemetry::lease_lost(self.id());
        }
    }

    pub(crate) fn generation(&self) -> Token {
        self.0.generation
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.0.fingerprint
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("id", self.id())
            .field("number", &self.number())
            .finish_non_exhaustive()
    }
}
