//! The store's operations on one key.

use crate::{
    RedisStoreBuilder, UnsafeSetting,
    error::{reply_error, server_code, unreadable},
    keys::Keys,
    link::Link,
    risk::{Info, Requirements},
    script::{READ, UPDATE},
    value::{self, millis},
    watch::every_second,
};
use idem_store::{
    Change, Claim, Claimed, Condition, Id, IdempotencyStore, Page, Record, Stats, StoreError,
    Update, async_trait,
};
use redis::{Cmd, RedisError, Value};
use std::{
    error::Error,
    fmt,
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

/// Keeps records in Redis or Valkey, one string for each. Clones share a connection.
#[derive(Clone)]
pub struct RedisStore(Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) link: Link,
    pub(crate) keys: Keys,
    requirements: Requirements,
    /// The last judgement of the masters' settings. While it is an error, nothing is claimed.
    verdict: RwLock<Result<(), StoreError>>,
    confirm: bool,
    /// Cleared by the first server that does not know `SET … IFEQ`.
    has_ifeq: AtomicBool,
}

/// Why a record is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// To act on it. The caller may find there a write of its own that is not yet confirmed.
    Decide,
    /// To list or count it. A response is left on the server, and reads as empty.
    List,
}

impl RedisStore {
    /// Connects with the default settings. The scheme chooses the topology:
    ///
    /// | Topology | URL |
    /// |---|---|
    /// | one node | `redis://[USER:PASSWORD@]HOST[:PORT][/DB]` |
    /// | Cluster | `redis+cluster://[USER:PASSWORD@]HOST[:PORT][,HOST…]` |
    /// | Sentinel | `redis+sentinel://[USER:PASSWORD@]HOST[:PORT][,HOST…]/NAME[/DB]` |
    ///
    /// The sentinels' own login goes in `?sentinel_username=…&sentinel_password=…`. For TLS, write
    /// `rediss` and enable one of the TLS features of the `redis` crate.
    ///
    /// A server with a [`Risk`](crate::Risk) is refused, and one that gains a risk later gets no
    /// more claims. The store reconnects by itself, for as long as the Tokio runtime that it
    /// connected on is running.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::builder().connect(url).await
    }

    /// Starts from the default settings.
    pub fn builder() -> RedisStoreBuilder {
        RedisStoreBuilder::default()
    }

    pub(crate) fn new(link: Link, keys: Keys, requirements: Requirements, confirm: bool) -> Self {
        let (verdict, has_ifeq) = (RwLock::new(Ok(())), AtomicBool::new(true));
        let inner = Arc::new(Inner { link, keys, requirements, verdict, confirm, has_ifeq });
        every_second(&inner, Inner::judge_masters);
        Self(inner)
    }

    /// Counts the records. It walks every key on every master, so records that change meanwhile
    /// may be missed or counted twice. Redis removes expired records itself, so none is counted.
    /// An unreadable record is an error that names it.
    pub async fn stats(&self) -> Result<Stats, StoreError> {
        self.0.stats().await
    }

    /// The settings under which a master can forget claims, as they are now, accepted or not.
    pub async fn unsafe_settings(&self) -> Result<Vec<UnsafeSetting>, StoreError> {
        Ok(self.0.link.masters().await?.iter().flat_map(Info::unsafe_settings).collect())
    }
}

impl Inner {
    /// A cluster or a connection manager changes masters unseen, and a setting can change live.
    async fn judge_masters(self: Arc<Self>) {
        if let Ok(masters) = self.link.reachable_masters().await {
            let mut serving = masters.iter().filter(|master| master.is_serving());
            let verdict = serving.try_for_each(|master| self.requirements.check_risks(master));
            *self.verdict.write().unwrap_or_else(PoisonError::into_inner) = verdict;
        }
    }

    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        self.verdict.read().unwrap_or_else(PoisonError::into_inner).clone()?;
        let key = self.keys.name(&claim.id);
        let ttl_ms = millis(claim.lease) + millis(claim.retention);
        let command = set(&key, &value::claimed(claim), ttl_ms, [b"NX", b"GET"]);
        let otherwise = match self.link.send(&key, command, self.confirm).await? {
            Value::Nil => return Ok(Claimed::Won(())),
            Value::BulkString(found) if value::is_done(&found) => {
                return value::decode(found.into(), None).map(Claimed::Found);
            }
            // The lease of a claim follows from its time to live, which `SET` does not return.
            Value::BulkString(_) => Ok(Claimed::Busy),
            // A full server refuses any `SET`, but can still replay.
            reply if server_code(&reply) == Some("OOM") => Err(reply_error(reply)),
            reply => return Err(reply_error(reply)),
        };
        self.read(&key, Purpose::Decide).await?.map_or(otherwise, |found| Ok(Claimed::Found(found)))
    }

    pub(crate) async fn read(
        &self,
        key: &str,
        purpose: Purpose,
    ) -> Result<Option<Record>, StoreError> {
        let confirm = self.confirm && purpose == Purpose::Decide;
        let word = match purpose {
            Purpose::List => "list",
            Purpose::Decide if confirm => "confirm",
            Purpose::Decide => "get",
        };
        let reply = match READ.run(&self.link, key, confirm, |call| _ = call.arg(word)).await? {
            Value::Nil => return Ok(None),
            reply => reply.into_sequence().map_err(reply_error)?,
        };
        let Ok([Value::BulkString(found), Value::Int(ttl_ms)]) = <[Value; 2]>::try_from(reply)
        else {
            return Err(unreadable());
        };
        let expires_in = Duration::from_millis(ttl_ms.try_into().map_err(|_| unreadable())?);
        value::decode(found.into(), Some(expires_in)).map(Some)
    }

    /// Completes a first claim without a script, by comparing the whole value.
    /// `false` says only that the script has to decide.
    async fn complete_natively(&self, key: &str, update: &Update) -> Result<bool, StoreError> {
        let (Some(origin), Change::Complete { response, retention }) =
            (&update.origin, &update.change)
        else {
            return Ok(false);
        };
        if update.condition != Condition::Owner(origin.owner) || !self.has_ifeq.load(Relaxed) {
            return Ok(false);
        }
        let (claimed, done) = (value::claimed(origin), value::done(origin, response));
        let command = set(key, &done, millis(*retention), [b"IFEQ", &claimed]);
        let reply = self.link.send(key, command, self.confirm).await?;
        if matches!(&reply, Value::ServerError(error) if error.details() == Some("syntax error")) {
            self.has_ifeq.store(false, Relaxed);
        }
        Ok(reply == Value::Okay)
    }

    async fn update_by_script(&self, key: &str, update: &Update) -> Result<bool, StoreError> {
        let (condition, token) = match update.condition {
            Condition::Owner(token) => ("owner", token),
            Condition::Lapsed(token) => ("lapsed", token),
            Condition::Generation(token) => ("generation", token),
        };
        let arguments = |call: &mut Cmd| {
            call.arg(condition).arg(&token.0[..]);
            match &update.change {
                Change::Delete => call.arg("delete"),
                Change::Complete { response, retention } => {
                    call.arg("complete").arg(millis(*retention)).arg(&response[..])
                }
                Change::Hold(hold) => {
                    let (state, tail) = value::held(hold);
                    let ttl_ms = millis(hold.lease) + millis(hold.retention);
                    call.arg("hold").arg(ttl_ms).arg(tail).arg(state)
                }
            };
        };
        match UPDATE.run(&self.link, key, self.confirm, arguments).await? {
            Value::Int(1) => Ok(true),
            Value::Int(0) => Ok(false),
            _ => Err(unreadable()),
        }
    }
}

fn set(key: &str, value: &[u8], ttl_ms: u64, options: [&[u8]; 2]) -> Cmd {
    let mut command = Cmd::with_capacity(7, key.len() + value.len() + options[1].len() + 32);
    command.arg("SET").arg(key).arg(value).arg(options[0]).arg(options[1]);
    match ttl_ms {
        // `PX 0` is an error, and a deadline in 1970 means the same.
        0 => command.arg("PXAT").arg(1),
        _ => command.arg("PX").arg(ttl_ms),
    };
    command
}

/// A connection that the server closed while it was idle shows only when it is next used.
/// Claims and reads are sent again then. An update is not: the repeat of one that did apply
/// would be reported as refused.
fn connection_was_lost<T>(result: &Result<T, StoreError>) -> bool {
    let cause = result.as_ref().err().and_then(|error| error.source()?.downcast_ref());
    cause.is_some_and(|cause: &RedisError| {
        cause.is_connection_dropped() && !cause.is_connection_refusal()
    })
}

#[async_trait]
impl IdempotencyStore for RedisStore {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        let result = self.0.claim(claim).await;
        if connection_was_lost(&result) { self.0.claim(claim).await } else { result }
    }

    async fn get(&self, id: &Id) -> Result<Option<Record>, StoreError> {
        let key = self.0.keys.name(id);
        let result = self.0.read(&key, Purpose::Decide).await;
        if connection_was_lost(&result) { self.0.read(&key, Purpose::Decide).await } else { result }
    }

    async fn update(&self, update: &Update) -> Result<bool, StoreError> {
        let key = self.0.keys.name(&update.id);
        Ok(self.0.complete_natively(&key, update).await?
            || self.0.update_by_script(&key, update).await?)
    }

    async fn purge(&self, _limit: u32) -> Result<u32, StoreError> {
        Ok(0)
    }

    async fn claims(&self, after: Option<&str>, limit: u32) -> Result<Page, StoreError> {
        self.0.claims(after, limit).await
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("keys", &self.0.keys).finish_non_exhaustive()
    }
}
