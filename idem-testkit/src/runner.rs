//! Runs one rule as one test, and words its failure.

use futures_util::FutureExt;
use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

/// Ends a rule that hangs. It is shorter than a long lease, so those stay live throughout.
const RULE_LIMIT: Duration = Duration::from_secs(240);

/// Sets a case up and checks the rule on it, on a runtime of its own.
#[track_caller]
pub fn run<Case, Setup: Future<Output = Case>, Check: Future<Output = ()>>(
    name: &str,
    cost: &str,
    setup: impl FnOnce() -> Setup + Send + 'static,
    rule: impl FnOnce(Case) -> Check + Send + 'static,
) {
    let (sender, verdict) = mpsc::channel();
    // A blocking driver that hangs would stop a timer on the rule's own thread too.
    let checking = thread::Builder::new().name(name.into()).spawn(move || {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(2).enable_all().build().expect("a runtime starts");
        let verdict = runtime.block_on(async { judge(Box::pin(rule(setup().await))).await });
        runtime.shutdown_timeout(Duration::from_secs(5));
        let _ = sender.send(verdict);
    });
    let checking = checking.expect("a thread starts");
    let seen = match verdict.recv_timeout(RULE_LIMIT) {
        Ok(Ok(())) => return,
        Ok(Err(seen)) => seen,
        Err(RecvTimeoutError::Timeout) => format!("no answer within {RULE_LIMIT:?}"),
        // The setup failed, which says nothing about the rule.
        Err(RecvTimeoutError::Disconnected) => resume_unwind(checking.join().unwrap_err()),
    };
    panic!("broken rule: {}\nseen: {seen}\nin production: {cost}", name.replace('_', " "));
}

/// What a rule saw, if it failed.
pub async fn judge(rule: impl Future<Output = ()>) -> Result<(), String> {
    AssertUnwindSafe(rule).catch_unwind().await.map_err(|panic| {
        let literal = panic.downcast_ref::<&str>().copied();
        literal.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("a panic").into()
    })
}

/// A prefix that no other case, in this run or another, has.
pub(crate) fn namespace() -> String {
    format!("kit{:016x}", rand::random::<u64>())
}

/// The outputs of tasks that run in parallel. A task's panic becomes the caller's.
pub(crate) async fn in_parallel<F>(tasks: impl IntoIterator<Item = F>) -> Vec<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let tasks: Vec<_> = tasks.into_iter().map(tokio::spawn).collect();
    futures_util::future::join_all(tasks.into_iter().map(finished)).await
}

/// The task's output, or its panic.
pub(crate) async fn finished<T>(task: tokio::task::JoinHandle<T>) -> T {
    task.await.unwrap_or_else(|error| resume_unwind(error.into_panic()))
}

/// Emits a module with one test for each `rule: cost`.
#[doc(hidden)]
#[macro_export]
macro_rules! __tests {
    ($attributes:tt $module:ident, $suite:ident, $setup:expr; $($rule:ident: $cost:literal,)*) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;
            $($crate::__tests!(@one $attributes $suite, $setup, $rule, $cost);)*
        }
    };
    (@one [$($attribute:tt)*] $suite:ident, $setup:expr, $rule:ident, $cost:literal) => {
        #[test]
        $($attribute)*
        fn $rule() {
            use $crate::__private::$suite as rules;
            let rule = |case| rules::Case::check(case, rules::$rule);
            $crate::__private::run(stringify!($rule), $cost, || async { $setup }, rule);
        }
    };
}
