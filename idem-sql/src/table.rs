use idem_store::{StoreError, StoreErrorKind};
use std::{fmt, str::FromStr};

/// Leaves room for the index's suffix within PostgreSQL's 63 bytes.
const MAX_NAME_BYTES: usize = 56;

/// The name of the table that holds the keys: `idem_keys` by default.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    schema: Option<String>,
    name: String,
}

impl Table {
    /// Takes `name` or `schema.name`. Each has up to 56 lower-case letters, digits and
    /// underscores: the databases disagree on whether upper case names another table.
    pub fn new(name: &str) -> Result<Self, StoreError> {
        let (schema, table) = name.split_once('.').map_or((None, name), |(s, t)| (Some(s), t));
        let valid = |part: &str| {
            (1..=MAX_NAME_BYTES).contains(&part.len())
                && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        };
        if valid(table) && schema.is_none_or(valid) {
            return Ok(Self { schema: schema.map(Into::into), name: table.into() });
        }
        let message = format!(
            "{name:?} cannot name the table; use `name` or `schema.name`, each of up to \
             {MAX_NAME_BYTES} lower-case letters, digits and underscores"
        );
        Err(StoreError::new(StoreErrorKind::Misconfigured, message))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn schema(&self) -> Option<&str> {
        self.schema.as_deref()
    }

    /// The qualified name, with `suffix` added to its last part.
    pub(crate) fn quoted(&self, quote: &str, suffix: &str) -> String {
        let schema = self.schema().map(|it| format!("{quote}{it}{quote}.")).unwrap_or_default();
        format!("{schema}{quote}{}{suffix}{quote}", self.name)
    }
}

impl Default for Table {
    fn default() -> Self {
        Self { schema: None, name: "idem_keys".into() }
    }
}

impl FromStr for Table {
    type Err = StoreError;

    fn from_str(name: &str) -> Result<Self, StoreError> {
        Self::new(name)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.quoted("", ""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_could_be_more_than_a_name_is_refused() {
        let long = "t".repeat(57);
        for name in ["", ".", "a.", "a.b.c", "Keys", "a b", "a`b", "a\"b", "a?", "a;--", &long] {
            assert!(Table::new(name).unwrap_err().to_string().contains("lower-case"), "{name}");
        }
        assert_eq!(Table::new("app.keys_2").unwrap().quoted("`", ""), "`app`.`keys_2`");
    }
}
