use crate::{Error, Fingerprinter, LeftOut};
use arrayvec::ArrayString;
use idem_store::{Fingerprint, Id, InvalidId};
use serde::Serialize;
use std::fmt::{Display, Write};

/// One use of an idempotency key: its scope, the key, and the fingerprint of what is asked for.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) id: Id,
    pub(crate) fingerprint: Fingerprint,
}

/// A scope and key that still need their fingerprint. They cannot be claimed without it:
///
/// ```compile_fail,E0308
/// async fn pay(idem: idem_core::Idempotency<idem_core::MemoryStore>) {
///     let request = idem_core::Request::new("customer-7", "key-1").unwrap();
///     let _ = idem.claim::<u32>(&request).await;
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use = "say what is asked for with `json`, `bytes` or `fingerprint`"]
pub struct RequestBuilder {
    id: Id,
}

impl Request {
    /// Starts a request for `key`, as sent by the customer, tenant or consumer `scope`.
    ///
    /// The scope must be a stable id that you have verified, and not a credential: a token can
    /// change between retries, and a replay skips the checks that the work makes.
    #[expect(clippy::new_ret_no_self, reason = "a request without a fingerprint must not exist")]
    pub fn new(scope: impl Display, key: impl AsRef<str>) -> Result<RequestBuilder, Error> {
        let mut text = ArrayString::<{ Id::MAX_BYTES }>::new();
        write!(text, "{scope}").map_err(|_| InvalidId::ScopeTooLong(scope.to_string().len()))?;
        Ok(Id::new(&text, key.as_ref())?.into())
    }

    /// Starts a request in the scope that all callers share. Anybody who knows the key and the
    /// payload can then replay the response.
    pub fn shared(key: impl AsRef<str>) -> Result<RequestBuilder, Error> {
        Ok(Id::shared(key.as_ref())?.into())
    }

    /// The scope and key.
    pub fn id(&self) -> &Id {
        &self.id
    }

    /// The fingerprint.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }
}

impl From<Id> for RequestBuilder {
    fn from(id: Id) -> Self {
        Self { id }
    }
}

impl RequestBuilder {
    /// Refuses a key that is not a hyphenated UUID.
    pub fn uuid_only(self) -> Result<Self, Error> {
        self.id.require_uuid()?;
        Ok(self)
    }

    /// Fingerprints the operation's name and a payload, whose member order does not count.
    pub fn json<T: Serialize + ?Sized>(
        self,
        operation: &str,
        payload: &T,
    ) -> Result<Request, Error> {
        Ok(self.fingerprint(Fingerprinter::new(operation).json(payload, LeftOut::NONE)?.finish()))
    }

    /// Fingerprints the operation's name and a payload in which every byte counts.
    pub fn bytes(self, operation: &str, payload: impl AsRef<[u8]>) -> Request {
        self.fingerprint(Fingerprinter::new(operation).bytes(payload).finish())
    }

    /// Uses a fingerprint from a [`Fingerprinter`].
    pub fn fingerprint(self, fingerprint: Fingerprint) -> Request {
        Request { id: self.id, fingerprint }
    }
}
