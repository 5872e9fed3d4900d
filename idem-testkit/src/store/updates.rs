//! Who may change a claim, and what each change does.

use super::case::Case;
use crate::{
    calls::{
        by_owner, checkpoint, complete, completion, every_change, every_condition, hold, lapsed,
        live, renewal, takeover, when,
    },
    model::{Body, Shape},
};
use idem_core::{Change, Claim, Condition, Hold, Token};
use std::time::Duration;

/// Applies each kind of change to a claim of its own.
async fn every_change_applies(
    case: &Case,
    kind: fn(&idem_core::Id) -> Claim,
    condition: fn(Token) -> Condition,
) {
    for turn in 0..3 {
        let claim = case.claimed(kind).await;
        let change = every_change(&claim)[turn].clone();
        case.expect_applied(&when(&claim, condition(claim.owner), change)).await;
    }
}

async fn every_change_is_refused(case: &Case, claim: &Claim, condition: Condition) {
    for change in every_change(claim) {
        case.expect_refused(&when(claim, condition, change)).await;
    }
}

pub async fn the_owner_holds_completes_or_deletes_its_claim(case: Case) {
    every_change_applies(&case, live, Condition::Owner).await;
}

pub async fn a_late_owner_still_changes_a_claim_that_nobody_took(case: Case) {
    every_change_applies(&case, lapsed, Condition::Owner).await;
}

pub async fn a_stranger_changes_nothing(case: Case) {
    for claim in [case.claimed(live).await, case.claimed(lapsed).await] {
        let one_bit_off = |byte: usize| {
            let mut token = claim.owner;
            token.0[byte] ^= 0x20;
            token
        };
        for condition in [one_bit_off(0), one_bit_off(15)].into_iter().flat_map(every_condition) {
            every_change_is_refused(&case, &claim, condition).await;
        }
    }
}

pub async fn an_update_never_creates_a_record(case: Case) {
    let never_stored = lapsed(&case.id());
    for condition in every_condition(never_stored.owner) {
        every_change_is_refused(&case, &never_stored, condition).await;
    }
}

pub async fn an_update_touches_only_its_own_key(case: Case) {
    for turn in 0..3 {
        let claim = case.claimed(live).await;
        let twin = case.a.win(Claim { id: case.id(), ..claim.clone() }).await;
        case.a.apply(&by_owner(&claim, every_change(&claim)[turn].clone())).await;
        assert_eq!(case.b.shape(&twin.id).await, Some(Shape::of(&twin)));
    }
}

pub async fn a_response_never_changes(case: Case) {
    for response in ["receipt", ""] {
        let claim = case.done(response).await;
        for condition in every_condition(claim.owner) {
            every_change_is_refused(&case, &claim, condition).await;
        }
    }
}

pub async fn a_repeated_completion_keeps_the_response(case: Case) {
    let claim = case.done("receipt").await;
    case.b.update(&complete(&claim, "receipt")).await;
    let done = Shape { body: Body::Done("receipt".into()), ..Shape::of(&claim) };
    assert_eq!(case.a.shape(&claim.id).await, Some(done));
}

pub async fn a_lapsed_claim_is_taken_over_or_resolved(case: Case) {
    every_change_applies(&case, lapsed, Condition::Lapsed).await;
}

pub async fn a_takeover_needs_a_lease_that_is_still_lapsed(case: Case) {
    let renewed = case.claimed(lapsed).await;
    case.a.apply(&hold(&renewed, renewal(&renewed))).await;
    let completed = case.claimed(lapsed).await;
    case.a.apply(&complete(&completed, "receipt")).await;

    for claim in [case.claimed(live).await, renewed, completed] {
        every_change_is_refused(&case, &claim, Condition::Lapsed(claim.owner)).await;
    }
}

pub async fn a_takeover_shuts_the_old_owner_out(case: Case) {
    let claim = case.claimed(lapsed).await;
    // The heir's lease has lapsed too, so only the token tells the two apart.
    let heir = Hold { lease: Duration::ZERO, ..takeover(&claim) };
    case.a.apply(&when(&claim, Condition::Lapsed(claim.owner), Change::Hold(heir.clone()))).await;

    every_change_is_refused(&case, &claim, Condition::Owner(claim.owner)).await;
    every_change_is_refused(&case, &claim, Condition::Lapsed(claim.owner)).await;
    case.expect_applied(&when(&claim, Condition::Owner(heir.owner), completion("receipt"))).await;
}

pub async fn a_generation_outlives_a_takeover(case: Case) {
    for turn in 0..3 {
        let claim = case.claimed(live).await;
        let heir = takeover(&claim);
        case.a.apply(&hold(&claim, heir.clone())).await;
        every_change_is_refused(&case, &claim, Condition::Generation(heir.owner)).await;
        let change = every_change(&claim)[turn].clone();
        case.expect_applied(&when(&claim, Condition::Generation(claim.owner), change)).await;
    }
}

pub async fn a_deleted_key_starts_a_new_generation(case: Case) {
    let first = case.claimed(live).await;
    let terms = Hold { attempt: 3, released: true, ..checkpoint(&first, "step 1") };
    case.a.apply(&hold(&first, terms)).await;
    case.a.apply(&by_owner(&first, Change::Delete)).await;

    let second = case.b.win(lapsed(&first.id)).await;
    assert_eq!(case.a.shape(&first.id).await, Some(Shape::of(&second)));
    for condition in every_condition(first.owner) {
        every_change_is_refused(&case, &first, condition).await;
    }
}

pub async fn a_hold_that_changes_no_value_still_applies(case: Case) {
    let claim = case.claimed(live).await;
    // Back to back, some land in the same millisecond and so write the same deadline.
    let update = hold(&claim, renewal(&claim));
    for _ in 0..8 {
        futures_util::future::join_all((0..4).map(|turn| case.handle(turn).apply(&update))).await;
    }
}

pub async fn a_hold_sets_the_attempt_and_the_released_mark(case: Case) {
    let claim = case.claimed(live).await;
    for (attempt, released) in
        [(2, true), (300, false), (70_000, true), (u32::MAX, true), (1, false)]
    {
        case.expect_applied(&hold(&claim, Hold { attempt, released, ..renewal(&claim) })).await;
    }
}

pub async fn a_checkpoint_stays_until_it_is_replaced(case: Case) {
    let claim = case.claimed(live).await;
    let freed = Hold { lease: Duration::ZERO, released: true, ..renewal(&claim) };
    for terms in [
        checkpoint(&claim, "the first step"),
        renewal(&claim),
        checkpoint(&claim, "step 2"),
        freed,
        takeover(&claim),
    ] {
        case.expect_applied(&hold(&claim, terms)).await;
    }
    let update = when(&claim, Condition::Generation(claim.owner), completion("ok"));
    case.expect_applied(&update).await;
}

pub async fn the_creation_time_never_changes(case: Case) {
    let claim = case.claimed(live).await;
    let created_at = case.b.record(&claim.id).await.created_at;
    let apart = created_at.duration_since(claim.created_at).unwrap_or_else(|it| it.duration());
    assert!(apart < Duration::from_secs(600), "the creation time is {apart:?} off");

    for change in [Change::Hold(renewal(&claim)), Change::Hold(takeover(&claim)), completion("ok")]
    {
        crate::waiting::outlast(Duration::ZERO).await;
        case.a.apply(&when(&claim, Condition::Generation(claim.owner), change)).await;
        assert_eq!(case.b.record(&claim.id).await.created_at, created_at);
    }
}
