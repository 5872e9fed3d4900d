//! What a rule works with: two handles on the store, and a scope of its own.

use crate::{
    calls::{complete, live},
    model::{Body, Shape},
    runner::namespace,
    waiting::Polling,
};
use idem_core::{
    Bytes, Claim, Claimed, Id, IdempotencyStore, Record, StoreError, StoreErrorKind, Update,
};
use std::{
    any::Any,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

/// Two handles on one store, as two processes would have them. A pair converts into this.
pub struct Handles {
    stores: [Arc<dyn IdempotencyStore>; 2],
    kept: Vec<Box<dyn Any + Send + Sync>>,
}

impl Handles {
    /// The handles should share nothing but the store: give each its own pool or connection.
    pub fn new(first: impl IdempotencyStore, second: impl IdempotencyStore) -> Self {
        Self { stores: [Arc::new(first), Arc::new(second)], kept: Vec::new() }
    }

    /// Keeps something alive until the test ends, such as the store's temporary directory.
    #[must_use]
    pub fn keeping(mut self, guard: impl Any + Send + Sync) -> Self {
        self.kept.push(Box::new(guard));
        self
    }
}

impl<A: IdempotencyStore, B: IdempotencyStore> From<(A, B)> for Handles {
    fn from((first, second): (A, B)) -> Self {
        Self::new(first, second)
    }
}

impl fmt::Debug for Handles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handles").finish_non_exhaustive()
    }
}

/// One run of one rule.
pub struct Case {
    pub(crate) a: Probe,
    pub(crate) b: Probe,
    pub(crate) scope: String,
    keys_used: AtomicU32,
    _kept: Vec<Box<dyn Any + Send + Sync>>,
}

impl Case {
    /// A case in a new scope.
    pub fn new(handles: impl Into<Handles>) -> Self {
        let Handles { stores, kept } = handles.into();
        let [a, b] = stores.map(Probe);
        Self { a, b, scope: namespace(), keys_used: AtomicU32::new(0), _kept: kept }
    }

    /// Checks the rule.
    pub async fn check<R: Future<Output = ()>>(self, rule: impl FnOnce(Self) -> R) {
        rule(self).await;
    }

    /// A key that holds nothing.
    pub(crate) fn id(&self) -> Id {
        Id::new(&self.scope, &format!("key-{}", self.keys_used.fetch_add(1, Relaxed))).unwrap()
    }

    /// Either handle, in turn.
    pub(crate) fn handle(&self, turn: usize) -> &Probe {
        [&self.a, &self.b][turn % 2]
    }

    /// Stores a claim of the given kind under a new key.
    pub(crate) async fn claimed(&self, kind: fn(&Id) -> Claim) -> Claim {
        self.a.win(kind(&self.id())).await
    }

    /// Stores a response under a new key.
    pub(crate) async fn done(&self, response: impl Into<Bytes>) -> Claim {
        let claim = self.claimed(live).await;
        self.a.apply(&complete(&claim, response)).await;
        claim
    }

    /// Sends an update that must apply, and checks all that the other handle then reads.
    pub(crate) async fn expect_applied(&self, update: &Update) {
        let before = self.b.shape(&update.id).await.expect("the record is gone");
        self.a.apply(update).await;
        let after = self.b.shape(&update.id).await;
        assert_eq!(after, before.after(&update.change), "the record is wrong after {update:?}");
    }

    /// Sends an update that must be refused, and checks that it left the record alone.
    pub(crate) async fn expect_refused(&self, update: &Update) {
        let before = self.a.shape(&update.id).await;
        assert!(!self.b.update(update).await, "{update:?} was applied to {before:?}");
        let after = self.a.shape(&update.id).await;
        assert_eq!(after, before, "{update:?} was refused, yet changed the record");
    }
}

/// A handle whose calls fail the rule on an error, after asking again where a caller should.
#[derive(Clone)]
pub(crate) struct Probe(pub(crate) Arc<dyn IdempotencyStore>);

impl Probe {
    /// What the claim found, or `None` if it won.
    pub(crate) async fn claim(&self, claim: &Claim) -> Option<Record> {
        let mut polling = Polling::until("a claim stops answering `Busy`");
        loop {
            match answered(|| self.0.claim(claim)).await {
                Claimed::Won(()) => return None,
                Claimed::Found(record) => return Some(record),
                Claimed::Busy => polling.pause().await,
            }
        }
    }

    pub(crate) async fn win(&self, claim: Claim) -> Claim {
        let found = self.claim(&claim).await;
        assert_eq!(found, None, "{:?} should be free, but a claim found a record", claim.id);
        claim
    }

    /// What a new claim finds under a key that must be taken.
    pub(crate) async fn lose(&self, id: &Id) -> Record {
        let found = self.claim(&live(id)).await;
        found.unwrap_or_else(|| panic!("a claim won {id:?}, which holds a record"))
    }

    pub(crate) async fn get(&self, id: &Id) -> Option<Record> {
        answered(|| self.0.get(id)).await
    }

    pub(crate) async fn record(&self, id: &Id) -> Record {
        self.get(id).await.unwrap_or_else(|| panic!("the record of {id:?} is gone"))
    }

    pub(crate) async fn shape(&self, id: &Id) -> Option<Shape> {
        self.get(id).await.map(Shape::from)
    }

    pub(crate) async fn body(&self, id: &Id) -> Option<Body> {
        self.shape(id).await.map(|shape| shape.body)
    }

    pub(crate) async fn update(&self, update: &Update) -> bool {
        answered(|| self.0.update(update)).await
    }

    pub(crate) async fn apply(&self, update: &Update) {
        assert!(self.update(update).await, "{update:?} should apply, but was refused");
    }

    pub(crate) async fn purge(&self, limit: u32) -> u32 {
        answered(|| self.0.purge(limit)).await
    }

    /// The claims in scopes that start with `prefix` on one page, and where the next page starts.
    pub(crate) async fn page(
        &self,
        prefix: &str,
        after: Option<&str>,
        limit: u32,
    ) -> (Vec<(Id, Record)>, Option<String>) {
        let mut page = answered(|| self.0.claims(after, limit)).await;
        page.claims.retain(|(id, _)| id.scope().starts_with(prefix));
        (page.claims, page.next)
    }

    /// The claims in scopes that start with `prefix`, from a walk to the end.
    pub(crate) async fn walk(&self, prefix: &str) -> Vec<(Id, Record)> {
        let (mut claims, mut next) = self.page(prefix, None, 500).await;
        while let Some(after) = next {
            let page = self.page(prefix, Some(&after), 500).await;
            claims.extend(page.0);
            next = page.1;
        }
        claims
    }
}

/// A call that ends in a conflict had no effect, so it is made again.
async fn answered<T, F: Future<Output = Result<T, StoreError>>>(call: impl Fn() -> F) -> T {
    let mut polling = Polling::until("a call stops ending in a conflict");
    loop {
        match call().await {
            Ok(answer) => return answer,
            Err(error) if error.kind() == StoreErrorKind::Conflict => polling.pause().await,
            Err(error) => panic!("the store failed: {error:?}"),
        }
    }
}
