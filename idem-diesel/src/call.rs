//! Binds values and decodes rows, for every database and both Diesels.

use diesel::{
    QueryResult,
    backend::Backend,
    deserialize::FromSql,
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    row::{Field, Row},
    serialize::{self, Output, ToSql},
    sql_types::{BigInt, Binary, Nullable, Untyped},
};
use idem_sql::{Column, Parameter, Statement, Value};
use idem_store::Bytes;
use std::fmt;

/// One thing to send. It owns its values, so that it can move to a blocking thread.
pub enum Call {
    Execute(Prepared),
    Query(Prepared),
    Script(String),
}

#[derive(Default)]
pub struct Reply {
    pub(crate) matched: usize,
    pub(crate) rows: Vec<Vec<Value>>,
}

/// A statement that Diesel prepares once for each connection, which it never does for `sql_query`.
pub struct Prepared {
    pub(crate) text: String,
    binds: Vec<Bind>,
    columns: &'static [Column],
    pub(crate) cached: bool,
}

enum Bind {
    Int(i64),
    Bytes(Unlogged),
}

/// Diesel shows each bound value to the application's query log, by its `Debug`.
struct Unlogged(Bytes);

impl From<&Statement> for Prepared {
    fn from(statement: &Statement) -> Self {
        let bind = |parameter: &Parameter| match parameter {
            Parameter::Int(int) => Bind::Int(*int),
            Parameter::Bytes(bytes) => Bind::Bytes(Unlogged(bytes.clone())),
        };
        let binds = statement.parameters().iter().map(bind).collect();
        Self { text: statement.text().into(), binds, columns: statement.columns(), cached: true }
    }
}

impl Prepared {
    #[cfg(feature = "mysql")]
    pub(crate) fn plain(text: &str) -> Self {
        Self { text: text.into(), binds: Vec::new(), columns: &[], cached: true }
    }

    /// A value of the wrong kind makes its row unreadable, where an error would fail the whole
    /// batch as an outage. `fits` tells the kind on SQLite, where a column can hold any.
    pub(crate) fn decode<'a, DB: Backend>(
        &self,
        row: &impl Row<'a, DB>,
        fits: impl Fn(DB::RawValue<'_>, Column) -> bool,
    ) -> Vec<Value>
    where
        i64: FromSql<BigInt, DB>,
        Vec<u8>: FromSql<Binary, DB>,
    {
        let value = |(index, &column): (usize, &Column)| {
            let field = row.get(index).filter(|it| it.value().is_none_or(|raw| fits(raw, column)));
            match column {
                Column::Int => field
                    .and_then(|it| FromSql::<BigInt, DB>::from_nullable_sql(it.value()).ok())
                    .map_or(Value::Bytes(None), Value::Int),
                Column::Bytes => field
                    .and_then(|it| {
                        FromSql::<Nullable<Binary>, DB>::from_nullable_sql(it.value()).ok()
                    })
                    .map_or(Value::Int(0), Value::Bytes),
            }
        };
        self.columns.iter().enumerate().map(value).collect()
    }
}

impl<DB: Backend> QueryFragment<DB> for Prepared
where
    i64: ToSql<BigInt, DB>,
    [u8]: ToSql<Binary, DB>,
{
    fn walk_ast<'b>(&'b self, mut pass: AstPass<'_, 'b, DB>) -> QueryResult<()> {
        if !self.cached {
            pass.unsafe_to_cache_prepared();
        }
        let mut binds = self.binds.iter();
        for piece in self.text.split('?') {
            pass.push_sql(piece);
            match binds.next() {
                Some(Bind::Int(int)) => pass.push_bind_param::<BigInt, _>(int)?,
                Some(Bind::Bytes(bytes)) => pass.push_bind_param::<Binary, _>(bytes)?,
                None => {}
            }
        }
        Ok(())
    }
}

/// With no static id, Diesel's cache goes by the text.
impl QueryId for Prepared {
    type QueryId = ();

    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for Prepared {
    type SqlType = Untyped;
}

impl<DB: Backend> ToSql<Binary, DB> for Unlogged
where
    [u8]: ToSql<Binary, DB>,
{
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, DB>) -> serialize::Result {
        self.0[..].to_sql(out)
    }
}

impl fmt::Debug for Unlogged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}
