//! The key header, quoted as RFC 8941 says or bare.

use crate::{Problem, ProblemKind};
use http::{HeaderMap, HeaderName};
use idem_core::{Id, InvalidId};
use sfv::{List, ListEntry, Parser};

/// The one key that the header holds, however often a client or proxy has repeated it.
pub(crate) fn parse(headers: &HeaderMap, name: &HeaderName, scope: &str) -> Result<Id, Problem> {
    let mut found = None;
    let mut add = |key: &str| {
        let id = Id::new(scope, key).map_err(|error| refusal(name, error))?;
        if *found.get_or_insert_with(|| id.clone()) != id {
            return Err(malformed(name, "it holds two different keys; send one"));
        }
        Ok(())
    };
    for line in headers.get_all(name) {
        // Proxies join repeated lines with this, and no key has a space.
        for value in String::from_utf8_lossy(line.as_bytes()).split(", ").map(str::trim_ascii) {
            if !value.starts_with('"') {
                add(value)?;
                continue;
            }
            let not_a_string =
                || malformed(name, "it opens a quote, but is not an RFC 8941 string");
            for entry in Parser::new(value).parse::<List>().map_err(|_| not_a_string())? {
                let ListEntry::Item(item) = entry else { return Err(not_a_string()) };
                add(item.bare_item.as_string().ok_or_else(not_a_string)?.as_str())?;
            }
        }
    }
    found.ok_or_else(|| {
        let detail =
            format!("send a unique key in the `{name}` header, and the same in each retry");
        Problem::new(ProblemKind::KeyMissing, detail)
    })
}

pub(crate) fn refusal(name: &HeaderName, error: InvalidId) -> Problem {
    match error {
        InvalidId::EmptyScope | InvalidId::ScopeTooLong(_) => {
            Problem::new(ProblemKind::NoScope, error.to_string())
        }
        _ => malformed(name, &error.to_string()),
    }
}

fn malformed(name: &HeaderName, cause: &str) -> Problem {
    Problem::new(ProblemKind::KeyMalformed, format!("the `{name}` header is refused: {cause}"))
}
