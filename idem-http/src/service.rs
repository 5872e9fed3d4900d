//! A request's way up to its claim. A client that hangs up cancels it only while its body is read.

use crate::{
    Outcome, Problem, ProblemKind, StoredResponse,
    body::Buffered,
    detach::DetachOnDrop,
    fingerprint, key,
    layer::{Config, Options},
    run::Run,
    slot::{Slot, State},
};
use axum::{body::Body, response::Response};
use bytes::Bytes;
use futures_util::{TryFutureExt, future::BoxFuture};
use http::{Request, request::Parts};
use idem_core::{Attempt, Begin, BoxError, Id, IdempotencyStore, RequestBuilder};
use std::{
    fmt, mem,
    sync::Arc,
    task::{Context, Poll},
};
use tower_service::Service;
use uuid::Uuid;

/// The service that an [`IdempotencyLayer`](crate::IdempotencyLayer) makes. It takes any body,
/// and gives the inner service a [`Body`].
pub struct IdempotencyService<S, Inner> {
    pub(crate) config: Arc<Config<S>>,
    pub(crate) inner: Inner,
}

impl<S, Inner, In, Out> Service<Request<In>> for IdempotencyService<S, Inner>
where
    S: IdempotencyStore,
    Inner: Service<Request<Body>, Response = Response<Out>> + Clone + Send + 'static,
    Inner::Future: Send,
    Inner::Error: Send,
    In: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = Inner::Error;
    type Future = BoxFuture<'static, Result<Response, Inner::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Inner::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let request = request.map(Body::new);
        let Config { begin, options, .. } = &*self.config;
        if !options.methods.contains(request.method())
            || begin.is_none() && options.lets_off(request.headers())
        {
            return Box::pin(self.inner.call(request).map_ok(|response| response.map(Body::new)));
        }
        // The service that was polled is the one that is ready.
        let unpolled = self.inner.clone();
        let mut inner = mem::replace(&mut self.inner, unpolled);
        let config = self.config.clone();
        Box::pin(async move {
            let options = &config.options;
            let admitted = async {
                let (claim, request) = read(options, request).await?;
                let handle = |request| async move { Ok(inner.call(request).await?.map(Body::new)) };
                // Cancelling a claim costs the store more than finishing it. If its queue is longer
                // than the clients' timeout, their retries would keep it so and get nothing done.
                let admitting = DetachOnDrop::new(admit(config.clone(), claim, request, handle));
                admitting.among(&options.claiming, options.max_running).await
            };
            match admitted.await {
                Ok(Begin::Fresh(running)) => running.await,
                Ok(Begin::Replay(stored)) => Ok(options.replay(stored)),
                Err(problem) => {
                    let mut response = options.refuse(problem);
                    // A layer that was put around this one by mistake must not store the refusal.
                    response.extensions_mut().insert(Outcome::NotExecuted);
                    Ok(response)
                }
            }
        })
    }
}

/// Buffers and fingerprints the request.
async fn read(
    options: &Options,
    request: Request<Body>,
) -> Result<(idem_core::Request, Request<Body>), Problem> {
    let (head, body) = request.into_parts();
    if head.extensions.get::<Attempt>().is_some() {
        return Err(Problem::misuse("two `IdempotencyLayer`s wrap this route; keep one"));
    }
    let id = options.identify(&head)?;

    let max_bytes = options.max_request_bytes;
    let body = Buffered::read(body, max_bytes, None).await.map_err(|_| {
        Problem::new(ProblemKind::BodyUnreadable, "the body broke off, and nothing was done")
    })?;
    let Some((data, _)) = body.as_whole() else {
        let detail = format!("the body is limited to {max_bytes} bytes");
        return Err(Problem::new(ProblemKind::BodyTooLarge, detail));
    };
    let claim =
        RequestBuilder::from(id).fingerprint(fingerprint::of(&head, data, &options.left_out));
    Ok((claim, Request::from_parts(head, Body::new(body))))
}

/// Claims the key, and puts the claim where the handler finds it. The handler then runs whether or
/// not anybody awaits it.
async fn admit<S: IdempotencyStore, E: Send + 'static, Handling>(
    config: Arc<Config<S>>,
    claim: idem_core::Request,
    mut request: Request<Body>,
    handle: impl FnOnce(Request<Body>) -> Handling,
) -> Result<Begin<StoredResponse, DetachOnDrop<'static, Result<Response, E>>>, Problem>
where
    Handling: Future<Output = Result<Response, E>> + Send + 'static,
{
    let Config { idem, begin, options } = &*config;
    let (attempt, state) = match begin {
        None => match idem.claim(&claim).await? {
            Begin::Replay(stored) => return Ok(Begin::Replay(stored)),
            Begin::Fresh(lease) => (lease.attempt().clone(), State::Lease(lease)),
        },
        Some(begin) => match begin(idem, &claim).await? {
            Begin::Replay(stored) => return Ok(Begin::Replay(stored)),
            Begin::Fresh(open) => {
                (open.attempt().clone(), State::Transaction { open, extracted: false })
            }
        },
    };
    // Counted after the claim, so that replays and waiting duplicates take no place.
    let place = options.running.token();
    let slot = Slot::new(state);
    request.extensions_mut().insert(attempt);
    request.extensions_mut().insert(slot.clone());
    let run = Run::new(config, claim, slot);
    Ok(Begin::Fresh(DetachOnDrop::new(run.finish(place, handle(request)))))
}

impl Options {
    fn lets_off(&self, headers: &http::HeaderMap) -> bool {
        self.key_optional && !headers.contains_key(&self.header)
    }

    fn identify(&self, head: &Parts) -> Result<Id, Problem> {
        let scope = (self.scope)(head);
        let refusal = |error| key::refusal(&self.header, error);
        if self.lets_off(&head.headers) {
            // Nobody can ask for this key again, so even the shared scope leaks nothing.
            let key = Uuid::new_v4().to_string();
            return Id::from_stored(&scope.unwrap_or_default(), &key).map_err(refusal);
        }
        let scope = scope.ok_or_else(|| {
            Problem::new(ProblemKind::NoScope, "a key belongs to its caller; authenticate first")
        })?;
        let id = key::parse(&head.headers, &self.header, &scope)?;
        if self.uuid_only {
            id.require_uuid().map_err(refusal)?;
        }
        Ok(id)
    }
}

impl<S, Inner: Clone> Clone for IdempotencyService<S, Inner> {
    fn clone(&self) -> Self {
        Self { config: self.config.clone(), inner: self.inner.clone() }
    }
}

impl<S, Inner: fmt::Debug> fmt::Debug for IdempotencyService<S, Inner> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyService").field("inner", &self.inner).finish_non_exhaustive()
    }
}
