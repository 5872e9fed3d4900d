//! Why the command failed, and the exit code that tells a script.

use idem_core::{Error, StoreError, StoreErrorKind};
use std::process::ExitCode;

pub const EXIT_CODES: &str = "Exit codes:
  0  done
  1  another failure, such as an unreadable record
  2  wrong arguments
  3  the key holds nothing
  4  the key is not abandoned, so it was not resolved
  5  check found an unsafe setting
  6  the store is unavailable; trying again can help
  7  the store is misconfigured: a wrong password, a missing table or file";

#[derive(Clone, Copy, Debug)]
pub enum Exit {
    Done = 0,
    Other = 1,
    Usage = 2,
    NotFound = 3,
    NotAbandoned = 4,
    Unsafe = 5,
    Unavailable = 6,
    Misconfigured = 7,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Failure {
    pub fn new(exit: Exit, message: impl ToString) -> Self {
        Self { exit, message: message.to_string() }
    }

    pub fn usage(message: impl ToString) -> Self {
        Self::new(Exit::Usage, message)
    }

    pub fn not_found() -> Self {
        let message = "the key holds nothing in this scope: it was never used, was released or \
            has expired";
        Self::new(Exit::NotFound, message)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        let exit = match error.kind() {
            StoreErrorKind::Misconfigured => Exit::Misconfigured,
            _ if error.is_retryable() => Exit::Unavailable,
            _ => Exit::Other,
        };
        Self::new(exit, error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Store(error) => error.into(),
            Error::InProgress => Self::new(
                Exit::NotAbandoned,
                "the claim is live, so its work may still be running; wait until its lease lapses",
            ),
            Error::LeaseLost => Self::new(Exit::NotAbandoned, "somebody else resolved the claim"),
            Error::InvalidSetting(_) => Self::usage(error),
            _ => Self::new(Exit::Other, error),
        }
    }
}
