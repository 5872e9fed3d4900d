//! Blocking Diesel on MySQL.

use super::{Link, blocking};
use crate::call::{Call, Prepared, Reply};
use diesel::{MysqlConnection, QueryResult, connection::TransactionManagerStatus};

pub(super) fn run(connection: &mut MysqlConnection, mut call: Call) -> QueryResult<Reply> {
    match &mut call {
        // A script takes three round trips, since Diesel turns multi-statements on and off around
        // it. The `COMMIT` that follows most calls needs only one.
        Call::Script(script) if script == "COMMIT" => call = Call::Execute(Prepared::plain(script)),
        // libmariadb hangs when it repeats a statement that failed while sending its rows, as a
        // read does that meets a lock. Diesel cannot drop one statement from its cache, so reads
        // that lock stay out of it, and the failure of any other retires the connection.
        Call::Query(read) => {
            let depth = connection.with_status(|status| status.transaction_depth())?;
            read.cached = depth.is_none() && !read.text.contains(" FOR UPDATE");
        }
        _ => {}
    }
    let reply = blocking::run(connection, &call, |_, _| true);
    if reply.is_err() && matches!(&call, Call::Query(read) if read.cached) {
        connection.with_status(TransactionManagerStatus::set_in_error);
    }
    reply
}
