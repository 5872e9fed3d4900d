use super::{ClaimSteps, Frame, Grammar, Locks, Place, SAVEPOINT};
use crate::{End, Table, driver::Answer, fault::Fault};

/// Short enough to feel immediate, and long enough for the locks that extend a table.
macro_rules! lock_timeout_ms {
    () => {
        "100"
    };
}

pub(super) const GRAMMAR: Grammar = Grammar {
    quote: "\"",
    // Unlike '\x…', this does not depend on `standard_conforming_strings`.
    hex: ("decode('", "', 'hex')"),
    bigint: "BIGINT",
    // `now()` is the start of the transaction, and `clock_timestamp()` cannot use an index.
    now: "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS BIGINT)",
    by_primary_key: "",
    locks: Locks::TimedOut,
    errors_are_costly: true,
    schema,
    // Two `CREATE TABLE IF NOT EXISTS` can collide. The number is "idem" in ASCII.
    migration: |schema| format!("SELECT pg_advisory_xact_lock(1768187245); {schema}"),
    hazards,
    one_key: Frame::NONE,
    // A plan for many keys that is cached while the table is small would scan it as it grows.
    many_keys: Frame {
        before: Some(concat!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off; ",
            "SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL lock_timeout = ",
            lock_timeout_ms!()
        )),
        after: Some("COMMIT"),
    },
    insert_absent: |into, rows| {
        let timeout = lock_timeout_ms!();
        format!(
            "INSERT INTO {into} SELECT * FROM (VALUES {rows}) claims \
             WHERE set_config('lock_timeout', '{timeout}', true) <> '' ON CONFLICT DO NOTHING"
        )
    },
    // `ANY` rules out a hash or merge join, either of which would read the whole table.
    joins_on_key: Some("scope = ANY (ARRAY[column1]) AND idem_key = ANY (ARRAY[column2])"),
    purge: |table, batch| {
        format!(
            "DELETE FROM {table} \
             WHERE ctid = ANY (ARRAY (SELECT ctid FROM {table} {batch} FOR UPDATE SKIP LOCKED))"
        )
    },
    purges_by_key: false,
    joined_reads: ("", ""),
    claim,
    unclaim: |place| match place {
        Place::Leased => None,
        Place::Owned => Some(End::Rollback),
        Place::Joined(_) => Some(End::Script("ROLLBACK TO idem_claim; RELEASE idem_claim")),
    },
    begin: "BEGIN",
    commit: End::Commit,
    rollback: End::Rollback,
    fault,
};

fn schema(table: &Table) -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS {quoted} (
    created_ms   BIGINT   NOT NULL,
    lease_end_ms BIGINT   NOT NULL,
    expires_ms   BIGINT   NOT NULL,
    attempt      BIGINT   NOT NULL,
    format       SMALLINT NOT NULL,
    released     SMALLINT NOT NULL,
    done         SMALLINT NOT NULL,
    scope        BYTEA    NOT NULL,
    idem_key     BYTEA    NOT NULL,
    fingerprint  BYTEA    NOT NULL,
    generation   BYTEA    NOT NULL,
    owner        BYTEA    NOT NULL,
    checkpoint   BYTEA,
    response     BYTEA,
    PRIMARY KEY (scope, idem_key)
);
CREATE INDEX IF NOT EXISTS \"{name}_expiry\" ON {quoted} (done, expires_ms);
",
        quoted = table.quoted("\"", ""),
        name = table.name()
    )
}

fn claim(place: Place, ClaimSteps { clear, insert, .. }: ClaimSteps) -> String {
    let short = lock_timeout_ms!();
    let (start, timeout, end) = match place {
        // The statements of one message are one transaction, and the setting ends with it.
        Place::Leased => return format!("SET LOCAL lock_timeout = {short}; {clear}{insert}"),
        Place::Owned => ("BEGIN", short.into(), SAVEPOINT),
        // Zero would mean no limit.
        Place::Joined(wait) => {
            let timeout = wait.as_millis().clamp(10, i32::MAX as u128).to_string();
            ("SAVEPOINT idem_claim", timeout, "RELEASE idem_claim")
        }
    };
    format!(
        "{start}; SELECT set_config('idem.lock_timeout', current_setting('lock_timeout'), true); \
         SET LOCAL lock_timeout = {timeout}; {clear}{insert}; \
         SELECT set_config('lock_timeout', current_setting('idem.lock_timeout'), true); {end}"
    )
}

fn hazards(table: &Table) -> Vec<(String, &'static str)> {
    let is = |setting, value| format!("current_setting('{setting}') = '{value}'");
    let unlogged = format!(
        "(SELECT relpersistence <> 'p' FROM pg_class WHERE oid = '{}'::regclass)",
        table.quoted("\"", "")
    );
    vec![
        (unlogged, "the table is unlogged, so a crash forgets every key"),
        (is("transaction_read_only", "on"), "the server is read-only; use the primary"),
        (is("fsync", "off"), "fsync is off, so a power cut can forget claims"),
        (
            is("synchronous_commit", "off"),
            "synchronous_commit is off, so a crash can forget claims",
        ),
    ]
}

fn fault(answer: &Answer) -> Fault {
    match answer.sqlstate.as_str() {
        "23505" => Fault::Duplicate,
        "55P03" => Fault::Locked,
        "40001" | "40P01" => Fault::Conflict,
        "25P02" => Fault::Aborted,
        "42P01" => Fault::MissingTable,
        "42703" | "42883" => Fault::ForeignTable,
        "25006" => Fault::ReadOnly,
        "28000" | "28P01" | "3D000" | "3F000" | "42501" => Fault::Denied,
        // PgBouncer reports a failed login as a protocol violation.
        "08P01" if answer.message.contains("authentication failed") => Fault::Denied,
        "08P01" if answer.message.contains("database") => Fault::Denied,
        constraint if constraint.starts_with("23") => Fault::Constraint,
        _ => Fault::Other,
    }
}
