//! Calls that overlap, and calls that are dropped midway.

use super::case::Case;
use crate::{
    calls::{
        by_owner, checkpoint, complete, completion, hinted, hold, lapsed, live, renewal, take_over,
        when,
    },
    model::Shape,
    runner::in_parallel,
    store::time::expired,
    waiting::cancel_at,
};
use idem_core::{Change, Claim, Condition, Id, Update};
use std::sync::Arc;
use tokio::sync::Barrier;

const ROUNDS: usize = 16;
const RIVALS: usize = 8;

async fn expect_one_claim_wins(case: &Case, id: &Id) {
    let start = Arc::new(Barrier::new(RIVALS));
    let answers = in_parallel((0..RIVALS).map(|turn| {
        let (handle, start, claim) = (case.handle(turn).clone(), start.clone(), live(id));
        async move {
            start.wait().await;
            (handle.claim(&claim).await.map(Shape::from), claim)
        }
    }))
    .await;

    let winners: Vec<_> = answers.iter().filter(|(found, _)| found.is_none()).collect();
    let [(_, winner)] = winners[..] else { panic!("{} of {RIVALS} claims won", winners.len()) };
    let stored = case.a.shape(id).await.expect("the winner's record is gone");
    for found in answers.iter().filter_map(|(found, _)| found.as_ref()).chain([&stored]) {
        assert_eq!(*found, Shape::of(winner), "this is not the winner's record");
    }
}

/// Sends updates that each rule the others out.
async fn expect_one_update_applies(case: &Case, claim: &Claim, updates: Vec<Update>) {
    let start = Arc::new(Barrier::new(updates.len()));
    let applied = in_parallel(updates.into_iter().enumerate().map(|(turn, update)| {
        let (handle, start) = (case.handle(turn).clone(), start.clone());
        async move {
            start.wait().await;
            handle.update(&update).await.then_some(update)
        }
    }))
    .await;

    let applied: Vec<_> = applied.into_iter().flatten().collect();
    let [winner] = &applied[..] else { panic!("exactly one should apply, not {applied:#?}") };
    assert_eq!(case.a.shape(&claim.id).await, Shape::of(claim).after(&winner.change));
}

pub async fn one_of_many_concurrent_claims_wins(case: Case) {
    for _ in 0..ROUNDS {
        expect_one_claim_wins(&case, &case.id()).await;
    }
}

pub async fn one_of_many_claims_on_an_expired_key_wins(case: Case) {
    for round in 0..2 * ROUNDS {
        expect_one_claim_wins(&case, &expired(&case, round).await.id).await;
    }
}

pub async fn one_of_many_concurrent_takeovers_wins(case: Case) {
    for _ in 0..ROUNDS {
        let claim = case.claimed(lapsed).await;
        expect_one_update_applies(&case, &claim, (0..RIVALS).map(|_| take_over(&claim)).collect())
            .await;
    }
}

pub async fn one_of_many_concurrent_completions_wins(case: Case) {
    for _ in 0..ROUNDS {
        let claim = case.claimed(live).await;
        let by_ticket = Condition::Generation(claim.owner);
        let callback = |turn| when(&claim, by_ticket, completion(format!("callback {turn}")));
        let own = [hinted(&claim, complete(&claim, "receipt")), by_owner(&claim, Change::Delete)];
        let updates = (2..RIVALS).map(callback).chain(own).collect();
        expect_one_update_applies(&case, &claim, updates).await;
    }
}

pub async fn a_takeover_and_a_late_owner_never_both_win(case: Case) {
    for round in 0..2 * ROUNDS {
        let claim = case.claimed(lapsed).await;
        let own = [complete(&claim, "receipt"), hold(&claim, renewal(&claim))][round % 2].clone();
        let mut updates = vec![own, take_over(&claim)];
        updates.rotate_left(round / 2 % 2);
        expect_one_update_applies(&case, &claim, updates).await;
    }
}

pub async fn a_claim_that_races_a_release_never_wins_unstored(case: Case) {
    let id = case.id();
    in_parallel((0..4).map(|turn| {
        let (handle, id) = (case.handle(turn).clone(), id.clone());
        async move {
            for _ in 0..2 * ROUNDS {
                let claim = live(&id);
                if handle.claim(&claim).await.is_none() {
                    let released = handle.update(&by_owner(&claim, Change::Delete)).await;
                    assert!(released, "a claim won, but the key does not hold it");
                }
            }
        }
    }))
    .await;
}

pub async fn a_dropped_call_happens_whole_or_not_at_all(case: Case) {
    let bystander = case.claimed(live).await;
    let expect_whole = async |id: &Id, before: Option<Shape>, after: Option<Shape>| {
        // A connection that still owes the dropped call its reply would give it to this one.
        assert_eq!(case.a.shape(&bystander.id).await, Some(Shape::of(&bystander)));
        let found = case.b.claim(&live(id)).await.map(Shape::from);
        assert!(found == before || found == after, "a dropped call left {found:?}");
        let record = case.b.record(id).await;
        assert!(record.expires_in.is_some(), "a dropped call left no expiry on {record:?}");
    };

    for point in 0.. {
        let new = live(&case.id());
        let mut ended = cancel_at(point, case.a.0.claim(&new)).await.is_some();
        expect_whole(&new.id, None, Some(Shape::of(&new))).await;

        for turn in 0..2 {
            let claim = case.claimed(lapsed).await;
            let saved = idem_core::Hold { attempt: 2, ..checkpoint(&claim, "step 1") };
            let update = [hold(&claim, saved), complete(&claim, "receipt")][turn].clone();
            ended &= cancel_at(point, case.a.0.update(&update)).await.is_some();
            let before = Shape::of(&claim);
            expect_whole(&claim.id, Some(before.clone()), before.after(&update.change)).await;
        }
        ended &= cancel_at(point, case.a.0.get(&new.id)).await.is_some();
        assert_eq!(case.a.get(&case.id()).await, None, "this is a dropped call's reply");
        if ended {
            break;
        }
    }
}
