use crate::{
    IDEMPOTENCY_KEY, IdempotencyService, Problem, StoredResponse, body, problem,
    slot::{self, Beginning},
};
use axum::response::{IntoResponse, Response};
use http::{HeaderName, Method, StatusCode, request::Parts};
use idem_core::{
    Error, Idempotency, IdempotencyStore, LeftOut, Request, Settings, TransactionalStore,
};
use std::{fmt, sync::Arc, time::Duration};
use tokio_util::task::TaskTracker;
use tower_layer::Layer;

/// Makes the routes under it safe to retry. Authentication and rate limits go outside it.
///
/// A clone with other settings serves other routes. Clones share their count of running handlers,
/// and [`drain`](Self::drain).
#[must_use]
pub struct IdempotencyLayer<S>(Arc<Config<S>>);

pub(crate) struct Config<S> {
    pub(crate) idem: Idempotency<S>,
    /// Set in the transactional mode.
    pub(crate) begin: Option<for<'a> fn(&'a Idempotency<S>, &'a Request) -> Beginning<'a>>,
    pub(crate) options: Options,
}

type ScopeFn = dyn Fn(&Parts) -> Option<String> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) scope: Arc<ScopeFn>,
    pub(crate) methods: Vec<Method>,
    pub(crate) header: HeaderName,
    pub(crate) key_optional: bool,
    pub(crate) uuid_only: bool,
    pub(crate) left_out: LeftOut,
    pub(crate) unstored_headers: Vec<HeaderName>,
    pub(crate) max_request_bytes: usize,
    pub(crate) max_buffer_time: Duration,
    pub(crate) max_running: usize,
    pub(crate) running: TaskTracker,
    /// Claims that go on after their client has hung up.
    pub(crate) claiming: TaskTracker,
    ok_on_replay: bool,
    format: Arc<dyn Fn(&Problem) -> Response + Send + Sync>,
}

impl<S: TransactionalStore> IdempotencyLayer<S> {
    /// Opens a transaction for each new key, which the handler extracts as [`Tx`](crate::Tx). The
    /// claim, the handler's writes and its response commit together if the status is below 400,
    /// and are rolled back otherwise.
    ///
    /// `scope` is as for [`leased`](Self::leased).
    pub fn transactional(
        idem: Idempotency<S>,
        scope: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let options = Options::new(Arc::new(scope));
        Self(Arc::new(Config { idem, begin: Some(slot::begin), options }))
    }
}

impl<S: IdempotencyStore> IdempotencyLayer<S> {
    /// Runs the handler at most once for each key, and stores its response whatever the status.
    ///
    /// `scope` names the customer or tenant that the key belongs to; `None` is answered with 401.
    /// It must be a stable id that you have verified, and not a credential: a token can change
    /// between retries, and a replay skips the handler's checks.
    pub fn leased(
        idem: Idempotency<S>,
        scope: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Config { idem, begin: None, options: Options::new(Arc::new(scope)) }))
    }

    /// Changes the engine's [`Settings`] for this layer: the wait, the retention, the resume
    /// policy, the largest stored response and the rest.
    pub fn configure(self, change: impl FnOnce(Settings) -> Settings) -> Result<Self, Error> {
        let Config { idem, begin, options } = &*self.0;
        let idem = idem.configure(change)?;
        Ok(Self(Arc::new(Config { idem, begin: *begin, options: options.clone() })))
    }

    /// The methods to protect; others pass through. `POST` and `PATCH` by default.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.with(|options| options.methods = methods.into_iter().collect())
    }

    /// The header that carries the key. `Idempotency-Key` by default.
    pub fn header(self, name: HeaderName) -> Self {
        self.with(|options| options.header = name)
    }

    /// Lets a request without a key run unprotected, where the default is 400. A transactional
    /// layer still gives it a transaction, under a random key.
    pub fn key_optional(self) -> Self {
        self.with(|options| options.key_optional = true)
    }

    /// Refuses a key that is not a hyphenated UUID.
    pub fn uuid_only(self) -> Self {
        self.with(|options| options.uuid_only = true)
    }

    /// JSON members that may differ between retries, named as [`LeftOut::new`] says.
    pub fn leave_out(self, members: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.with(|options| options.left_out = LeftOut::new(members))
    }

    /// Response headers and trailers that only the first caller gets, besides `Set-Cookie` and
    /// the hop-by-hop ones.
    pub fn unstored_headers(self, names: impl IntoIterator<Item = HeaderName>) -> Self {
        self.with(|options| options.unstored_headers.extend(names))
    }

    /// Replays any 2xx response as 200.
    pub fn ok_on_replay(self) -> Self {
        self.with(|options| options.ok_on_replay = true)
    }

    /// The largest request body; past it the answer is 413. 4 MiB by default.
    pub fn max_request_bytes(self, max_bytes: usize) -> Self {
        self.with(|options| options.max_request_bytes = max_bytes)
    }

    /// How long a streamed response is held back in order to store it. 5 s by default. A slower
    /// one streams on to its first caller, and retries get 410.
    pub fn max_buffer_time(self, max_time: Duration) -> Self {
        self.with(|options| options.max_buffer_time = max_time)
    }

    /// How many handlers may run at once, with or without their client; past it a new key gets
    /// 503. 4,096 by default.
    pub fn max_running(self, max_handlers: usize) -> Self {
        self.with(|options| options.max_running = max_handlers)
    }

    /// What each problem's `type` starts with; [`ProblemKind::name`](crate::ProblemKind::name)
    /// follows. `/problems/idempotency/` by default. Point it at your API's documentation.
    pub fn problem_base(self, base: impl Into<String>) -> Self {
        let base = base.into();
        self.format_problems(move |problem| problem.to_json(&base))
    }

    /// Answers in your own error format. The layer still adds `Retry-After` where it is due.
    pub fn format_problems<R: IntoResponse>(
        self,
        format: impl Fn(&Problem) -> R + Send + Sync + 'static,
    ) -> Self {
        self.with(|options| options.format = Arc::new(move |it| format(it).into_response()))
    }

    /// Waits for the handlers that are still running, and then for [`Idempotency::drain`]. Call it
    /// once the server has stopped, under a timeout of your choice.
    pub async fn drain(&self) {
        let Config { idem, options, .. } = &*self.0;
        for tasks in [&options.claiming, &options.running] {
            tasks.close();
            tasks.wait().await;
        }
        idem.drain().await;
    }

    fn with(self, change: impl FnOnce(&mut Options)) -> Self {
        let mut options = self.0.options.clone();
        change(&mut options);
        Self(Arc::new(Config { idem: self.0.idem.clone(), begin: self.0.begin, options }))
    }
}

impl Options {
    fn new(scope: Arc<ScopeFn>) -> Self {
        Self {
            scope,
            methods: vec![Method::POST, Method::PATCH],
            header: IDEMPOTENCY_KEY,
            key_optional: false,
            uuid_only: false,
            left_out: LeftOut::default(),
            unstored_headers: Vec::new(),
            max_request_bytes: body::DEFAULT_MAX_BYTES,
            max_buffer_time: body::DEFAULT_MAX_TIME,
            max_running: 4096,
            running: TaskTracker::new(),
            claiming: TaskTracker::new(),
            ok_on_replay: false,
            format: Arc::new(|problem| problem.to_json(problem::DEFAULT_BASE)),
        }
    }

    pub(crate) fn refuse(&self, problem: Problem) -> Response {
        problem.add_retry_after((self.format)(&problem))
    }

    pub(crate) fn replay(&self, stored: StoredResponse) -> Response {
        let mut response = match stored.replay() {
            Ok(response) => response,
            Err(problem) => return self.refuse(problem),
        };
        if self.ok_on_replay && response.status().is_success() {
            *response.status_mut() = StatusCode::OK;
        }
        response
    }
}

impl<S, Inner> Layer<Inner> for IdempotencyLayer<S> {
    type Service = IdempotencyService<S, Inner>;

    fn layer(&self, inner: Inner) -> Self::Service {
        IdempotencyService { config: self.0.clone(), inner }
    }
}

impl<S> Clone for IdempotencyLayer<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for IdempotencyLayer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyLayer")
            .field("transactional", &self.0.begin.is_some())
            .field("idem", &self.0.idem)
            .finish_non_exhaustive()
    }
}
