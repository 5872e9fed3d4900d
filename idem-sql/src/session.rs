//! Runs statements on one connection.

use crate::{
    Driver, End, Parameter, Statement, Value,
    dialect::Frame,
    fault::{Failure, Fault},
    row::{self, Row, Values},
    sql::Sql,
};
use idem_store::{Id, StoreError, Update};

/// How often a statement that stands alone is sent when the database keeps aborting it.
pub(crate) const TRIES: usize = 8;

/// A connection with the statements to run on it.
pub(crate) struct Session<'a, D: Driver> {
    pub(crate) connection: &'a mut D::Connection,
    pub(crate) sql: &'a Sql,
    /// Whether each statement is a transaction of its own, which can be framed and repeated.
    pub(crate) alone: bool,
    /// Set while a statement is under way, and left set if the connection's state is in doubt.
    in_doubt: &'a mut bool,
}

enum Outcome {
    Matched(u64),
    Rows(Vec<Vec<Value>>),
}

impl<'a, D: Driver> Session<'a, D> {
    pub(crate) fn in_transaction(
        connection: &'a mut D::Connection,
        sql: &'a Sql,
        in_doubt: &'a mut bool,
    ) -> Self {
        Self { connection, sql, alone: false, in_doubt }
    }

    pub(crate) fn doubt(&mut self, in_doubt: bool) {
        *self.in_doubt = in_doubt;
    }

    pub(crate) async fn script(&mut self, script: &str) -> Result<(), Failure> {
        D::script(self.connection, script).await.map_err(|error| self.sql.failure(error))
    }

    pub(crate) async fn begin(&mut self, script: &str) -> Result<(), Failure> {
        D::begin(self.connection, script).await.map_err(|error| self.sql.failure(error))
    }

    pub(crate) async fn end(&mut self, end: End) -> Result<(), Failure> {
        D::end(self.connection, end).await.map_err(|error| self.sql.failure(error))
    }

    /// The frame for a statement on this many keys.
    pub(crate) fn frame(&self, keys: usize) -> Frame {
        if keys == 1 { self.sql.grammar.one_key } else { self.sql.grammar.many_keys }
    }

    async fn send(&mut self, statement: &Statement) -> Result<Outcome, Failure> {
        let outcome = match statement.columns {
            [] => D::execute(self.connection, statement).await.map(Outcome::Matched),
            _ => D::query(self.connection, statement).await.map(Outcome::Rows),
        };
        outcome.map_err(|error| self.sql.failure(error))
    }

    async fn run(&mut self, statement: &Statement, frame: Frame) -> Result<Outcome, Failure> {
        if !self.alone {
            return self.send(statement).await;
        }
        let mut tries = 1..TRIES;
        loop {
            self.doubt(true);
            if let Some(before) = frame.before {
                self.script(before).await?;
            }
            let outcome = self.send(statement).await;
            let fault = outcome.as_ref().err().map(|failure| failure.fault);
            if fault.is_some_and(|fault| !fault.is_contention() && fault != Fault::MissingTable) {
                return outcome;
            }
            if let Some(after) = frame.after {
                self.script(after).await?;
            }
            self.doubt(false);
            if fault != Some(Fault::Conflict) || tries.next().is_none() {
                return outcome;
            }
        }
    }

    pub(crate) async fn execute(
        &mut self,
        statement: &Statement,
        frame: Frame,
    ) -> Result<u64, Failure> {
        Ok(if let Outcome::Matched(rows) = self.run(statement, frame).await? { rows } else { 0 })
    }

    pub(crate) async fn query(
        &mut self,
        statement: &Statement,
        frame: Frame,
    ) -> Result<Vec<Vec<Value>>, Failure> {
        Ok(if let Outcome::Rows(rows) = self.run(statement, frame).await? { rows } else { vec![] })
    }

    pub(crate) async fn rows(
        &mut self,
        statement: &Statement,
        frame: Frame,
    ) -> Result<Vec<Row>, Failure> {
        let rows = self.query(statement, frame).await?.into_iter().map(Row::decode);
        rows.collect::<Result<_, _>>().map_err(|error| Failure { fault: Fault::Other, error })
    }

    /// The rows of these keys, in no order. `lock` is empty or a locking clause.
    pub(crate) async fn read(&mut self, ids: &[&Id], lock: &str) -> Result<Vec<Row>, Failure> {
        self.rows(&self.sql.select(ids, lock), self.frame(ids.len())).await
    }

    pub(crate) async fn update(&mut self, update: &Update) -> Result<bool, Failure> {
        Ok(self.execute(&self.sql.update(update), self.frame(1)).await? == 1)
    }

    /// Closes the frame of a statement that ran without one.
    pub(crate) async fn settle(&mut self) -> Result<(), Failure> {
        if let Some(after) = self.frame(1).after {
            self.doubt(true);
            self.script(after).await?;
            self.doubt(false);
        }
        Ok(())
    }

    pub(crate) async fn purge(&mut self, limit: u32) -> Result<u32, StoreError> {
        /// Keeps a list of keys well within every limit on parameters.
        const KEYS_AT_ONCE: usize = 512;
        let (sql, frame) = (self.sql, self.frame(1));
        let mut purged = 0;
        if sql.grammar.purges_by_key {
            let key = |row: Vec<Value>| {
                let mut values = Values(row.into_iter());
                Some([values.bytes()??, values.bytes()??].map(|it| Parameter::Bytes(it.into())))
            };
            let rows = self.query(&sql.expired_keys(limit), frame).await?;
            let keys: Option<Vec<_>> = rows.into_iter().map(key).collect();
            for keys in keys.ok_or_else(row::damaged)?.chunks(KEYS_AT_ONCE) {
                purged += self.execute(&sql.purge_keys(keys), frame).await?;
            }
        } else {
            purged = self.execute(&sql.purge(limit), frame).await?;
        }
        Ok(purged.try_into().unwrap_or(limit))
    }
}
