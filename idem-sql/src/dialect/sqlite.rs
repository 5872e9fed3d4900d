use super::{ClaimSteps, Frame, Grammar, Locks, Place, SAVEPOINT};
use crate::{End, Table, driver::Answer, fault::Fault};

pub(super) const GRAMMAR: Grammar = Grammar {
    quote: "\"",
    hex: ("x'", "'"),
    bigint: "INTEGER",
    // `unixepoch('subsec')` needs 3.42, which is newer than many systems' library.
    now: "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
    by_primary_key: "",
    locks: Locks::SingleWriter,
    errors_are_costly: false,
    schema,
    migration: |schema| format!("BEGIN IMMEDIATE; {schema} COMMIT"),
    hazards,
    one_key: Frame::NONE,
    many_keys: Frame::NONE,
    insert_absent: |into, rows| format!("INSERT INTO {into} VALUES {rows} ON CONFLICT DO NOTHING"),
    joins_on_key: None,
    purge: |table, batch| {
        format!("DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} {batch})")
    },
    purges_by_key: false,
    joined_reads: ("", ""),
    // An owned transaction is opened by `begin`, ahead of this script.
    claim: |place, ClaimSteps { clear, insert, .. }| match place {
        Place::Owned => format!("{clear}{insert}; {SAVEPOINT}"),
        _ => format!("{clear}{insert}"),
    },
    unclaim: |place| (place == Place::Owned).then_some(End::Rollback),
    // A deferred transaction that upgrades to a write ignores the busy timeout.
    begin: "BEGIN IMMEDIATE",
    commit: End::Commit,
    rollback: End::Rollback,
    fault,
};

fn schema(table: &Table) -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS {quoted} (
    scope        BLOB    NOT NULL,
    idem_key     BLOB    NOT NULL,
    format       INTEGER NOT NULL,
    fingerprint  BLOB    NOT NULL,
    generation   BLOB    NOT NULL,
    owner        BLOB    NOT NULL,
    attempt      INTEGER NOT NULL,
    released     INTEGER NOT NULL,
    done         INTEGER NOT NULL,
    created_ms   INTEGER NOT NULL,
    lease_end_ms INTEGER NOT NULL,
    expires_ms   INTEGER NOT NULL,
    checkpoint   BLOB,
    response     BLOB,
    PRIMARY KEY (scope, idem_key)
);
CREATE INDEX IF NOT EXISTS {index} ON \"{name}\" (done, expires_ms);
",
        quoted = table.quoted("\"", ""),
        index = table.quoted("\"", "_expiry"),
        name = table.name()
    )
}

fn hazards(_: &Table) -> Vec<(String, &'static str)> {
    vec![
        (
            "(SELECT synchronous FROM pragma_synchronous) < 2".into(),
            "synchronous is below FULL, so a power cut can forget claims",
        ),
        (
            "(SELECT journal_mode FROM pragma_journal_mode) IN ('off', 'memory')".into(),
            "journal_mode keeps no journal on disk, so a crash can lose or damage the keys",
        ),
    ]
}

fn fault(answer: &Answer) -> Fault {
    let says = |words| answer.message.contains(words);
    match () {
        () if says("UNIQUE constraint failed") => Fault::Duplicate,
        () if says("constraint failed") => Fault::Constraint,
        () if says("is locked") => Fault::Locked,
        () if says("no such table") => Fault::MissingTable,
        () if says("no such column") || says("has no column") => Fault::ForeignTable,
        () if says("readonly database") => Fault::ReadOnly,
        () if says("unable to open") || says("not a database") => Fault::Denied,
        () => Fault::Other,
    }
}
