//! Leases and expiry.
//!
//! No rule here needs the machine to be fast. A time that the store reports is compared with the
//! time that really passed around the call.

use super::case::Case;
use crate::{
    calls::{
        by_owner, checkpoint, complete, every_change, every_condition, fleeting, hinted, hold,
        live, renewal, take_over, when,
    },
    model::Shape,
    waiting::{BLINK, LONG, outlast},
};
use idem_core::{Change, Claim, Hold, Id, State};
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

/// How far the store's clock may drift from this one during a rule.
pub(crate) const DRIFT: Duration = Duration::from_millis(100);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// A purge from anywhere hides a store that forgets records only when they are purged. To hide it
/// here, one would have to land in each of this many gaps of a few milliseconds.
const EXPIRY_ROUNDS: usize = 36;

/// When a write that started the clocks was sent, and when it was answered.
pub(crate) struct Written(Instant, Instant);

pub(crate) async fn timed(write: impl Future) -> Written {
    let sent = Instant::now();
    write.await;
    Written(sent, Instant::now())
}

/// Checks the times that `get` and `claim` report. A response has no `lease`.
pub(crate) async fn expect_times(
    case: &Case,
    id: &Id,
    written: &Written,
    lease: Option<Duration>,
    retention: Duration,
) {
    let at_least = written.1.elapsed();
    let (got, found) = (case.b.record(id).await, case.b.lose(id).await);
    let at_most = written.0.elapsed();
    let expect = |what, left: Duration, whole: Duration| {
        let range = whole.saturating_sub(at_most + DRIFT)..=whole.saturating_sub(at_least) + DRIFT;
        assert!(range.contains(&left), "{what} is {left:?}, which is outside {range:?}");
    };
    for (record, may_omit_expiry) in [(got, false), (found, lease.is_none())] {
        if let (State::Claimed { lease_left, .. }, Some(lease)) = (record.state, lease) {
            expect("`lease_left`", lease_left, lease);
        }
        match record.expires_in {
            Some(left) => expect("`expires_in`", left, lease.unwrap_or_default() + retention),
            None => assert!(may_omit_expiry, "`expires_in` is missing"),
        }
    }
}

async fn expect_claim_times(case: &Case, claim: &Claim) -> Written {
    let written = timed(case.a.win(claim.clone())).await;
    expect_times(case, &claim.id, &written, Some(claim.lease), claim.retention).await;
    written
}

pub async fn a_claim_expires_one_retention_after_its_lease(case: Case) {
    expect_claim_times(&case, &Claim { retention: 2 * LONG, ..live(&case.id()) }).await;
}

pub async fn times_count_down_by_the_millisecond(case: Case) {
    let half_a_second_over = LONG + Duration::from_millis(500);
    let claim = Claim { lease: half_a_second_over, ..live(&case.id()) };
    let written = expect_claim_times(&case, &claim).await;
    for _ in 0..3 {
        outlast(3 * DRIFT).await;
        expect_times(&case, &claim.id, &written, Some(claim.lease), claim.retention).await;
    }
}

pub async fn a_hold_restarts_the_lease_and_the_expiry_from_now(case: Case) {
    let claim = case.claimed(live).await;
    outlast(3 * DRIFT).await;
    for (turn, (lease, retention)) in
        [(3 * LONG, LONG), (LONG, 2 * LONG), (Duration::ZERO, LONG)].into_iter().enumerate()
    {
        let update = hold(&claim, Hold { lease, retention, ..renewal(&claim) });
        let update = if turn == 0 { hinted(&claim, update) } else { update };
        let written = timed(case.a.apply(&update)).await;
        expect_times(&case, &claim.id, &written, Some(lease), retention).await;
    }
}

pub async fn a_response_expires_one_retention_after_it_is_stored(case: Case) {
    for (retention, with_hint) in [(LONG, false), (LONG, true), (3 * LONG, false), (3 * LONG, true)]
    {
        let claim = case.claimed(live).await;
        outlast(2 * DRIFT).await;
        let update = by_owner(&claim, Change::Complete { response: "receipt".into(), retention });
        let update = if with_hint { hinted(&claim, update) } else { update };
        let written = timed(case.a.apply(&update)).await;
        expect_times(&case, &claim.id, &written, None, retention).await;
    }
}

pub async fn a_refused_update_moves_no_deadline(case: Case) {
    let claim = live(&case.id());
    let written = timed(case.a.win(claim.clone())).await;
    let stranger = live(&claim.id);
    let longer = Hold { lease: 5 * LONG, ..renewal(&stranger) };
    for update in [hold(&stranger, longer), complete(&stranger, "receipt")] {
        case.expect_refused(&update).await;
    }
    expect_times(&case, &claim.id, &written, Some(LONG), LONG).await;
}

pub async fn long_times_do_not_overflow(case: Case) {
    // 60 days pass 32 bits of milliseconds, and 100 years pass 32 bits of seconds since 1970.
    for time in [60 * DAY, 100 * 366 * DAY] {
        let claim = Claim { lease: time, retention: time, ..live(&case.id()) };
        expect_claim_times(&case, &claim).await;
        let update = hold(&claim, Hold { lease: time, retention: time, ..renewal(&claim) });
        let written = timed(case.a.apply(&update)).await;
        expect_times(&case, &claim.id, &written, Some(time), time).await;
        case.a.apply(&by_owner(&claim, Change::Delete)).await;
    }
}

pub async fn the_callers_clock_decides_nothing(case: Case) {
    let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
    for created_at in [now - hour, now + hour] {
        let claim = Claim { created_at, ..live(&case.id()) };
        expect_claim_times(&case, &claim).await;
        let rival = Claim { created_at: now + 2 * hour, ..live(&claim.id) };
        assert_eq!(case.b.claim(&rival).await.map(Shape::from), Some(Shape::of(&claim)));

        let written = timed(case.a.apply(&hinted(&claim, hold(&claim, renewal(&claim))))).await;
        expect_times(&case, &claim.id, &written, Some(LONG), LONG).await;
    }
}

pub async fn a_lease_lapses_by_itself(case: Case) {
    let claim = case.a.win(Claim { lease: DRIFT, ..live(&case.id()) }).await;
    outlast(2 * DRIFT).await;
    let abandoned = Shape::of(&Claim { lease: Duration::ZERO, ..claim.clone() });
    assert_eq!(Shape::from(case.b.lose(&claim.id).await), abandoned);
    case.expect_applied(&take_over(&claim)).await;
}

/// A record that has just expired: by turns a new claim, a well-used claim and a response.
pub(crate) async fn expired(case: &Case, round: usize) -> Claim {
    let claim = case.claimed(if round.is_multiple_of(3) { fleeting } else { live }).await;
    let (lease, retention) = (Duration::ZERO, BLINK);
    let used = Hold { lease, retention, attempt: 5, released: true, ..checkpoint(&claim, "old") };
    let done = Change::Complete { response: "old".into(), retention };
    match round % 3 {
        0 => {}
        1 => case.a.apply(&hold(&claim, used)).await,
        _ => case.a.apply(&by_owner(&claim, done)).await,
    }
    outlast(BLINK).await;
    claim
}

pub async fn an_expired_record_is_not_reported(case: Case) {
    for round in 0..EXPIRY_ROUNDS {
        let old = expired(&case, round).await;
        assert_eq!(case.b.get(&old.id).await, None, "`get` reported an expired record");
    }
}

pub async fn an_expired_key_is_claimed_afresh(case: Case) {
    for round in 0..EXPIRY_ROUNDS {
        let old = expired(&case, round).await;
        let new = live(&old.id);
        let written = timed(case.b.win(new.clone())).await;
        let stored = case.a.shape(&old.id).await;
        assert_eq!(stored, Some(Shape::of(&new)), "part of the expired record lives on");
        expect_times(&case, &old.id, &written, Some(LONG), LONG).await;
    }
}

pub async fn an_expired_claim_takes_no_update(case: Case) {
    for round in 0..2 * EXPIRY_ROUNDS {
        let old = expired(&case, 0).await;
        let (condition, change) = (round % 3, round / 3 % 3);
        let update =
            when(&old, every_condition(old.owner)[condition], every_change(&old)[change].clone());
        let update = if round / 9 % 2 == 0 { update } else { hinted(&old, update) };
        assert!(!case.b.update(&update).await, "{update:?} was applied to an expired claim");
        assert_eq!(case.a.get(&old.id).await, None, "{update:?} revived an expired claim");
    }
}
