//! [`Update::origin`](idem_core::Update::origin) may make an update faster, and nothing else.

use super::case::Case;
use crate::{
    calls::{
        by_owner, checkpoint, complete, every_change, every_condition, hinted, hold, lapsed, live,
        renewal, takeover, when,
    },
    model::Shape,
};
use idem_core::{Change, Claim, Hold, Id, Update};
use std::time::Duration;

/// Tries every hinted update on a claim that `since` has happened to, against the model.
async fn hints_change_no_answer(
    case: &Case,
    kind: fn(&Id) -> Claim,
    since: impl Fn(&Claim) -> Option<Update>,
) {
    let mut untouched = None;
    for (condition, change) in (0..3).flat_map(|condition| (0..3).map(move |it| (condition, it))) {
        let (claim, held): (Claim, Option<Shape>) = match untouched.take() {
            Some(untouched) => untouched,
            None => {
                let claim = case.claimed(kind).await;
                if let Some(update) = since(&claim) {
                    case.b.apply(&update).await;
                }
                let held = case.b.shape(&claim.id).await;
                (claim, held)
            }
        };
        let condition = every_condition(claim.owner)[condition];
        let update = hinted(&claim, when(&claim, condition, every_change(&claim)[change].clone()));
        if held.as_ref().is_some_and(|held| held.admits(condition)) {
            case.expect_applied(&update).await;
        } else {
            case.expect_refused(&update).await;
            untouched = Some((claim, held));
        }
    }
}

pub async fn a_fresh_hint_changes_no_answer(case: Case) {
    hints_change_no_answer(&case, live, |_| None).await;
    hints_change_no_answer(&case, lapsed, |_| None).await;
}

pub async fn a_hint_from_before_a_hold_changes_no_answer(case: Case) {
    let holds: [fn(&Claim) -> Hold; 3] = [
        |claim| Hold { lease: Duration::ZERO, ..renewal(claim) },
        |claim| Hold { attempt: 7, ..checkpoint(claim, "step 1") },
        takeover,
    ];
    for terms in holds {
        hints_change_no_answer(&case, live, |claim| Some(hold(claim, terms(claim)))).await;
    }
    hints_change_no_answer(&case, lapsed, |claim| Some(hold(claim, renewal(claim)))).await;
}

pub async fn a_hint_never_brings_its_claim_back(case: Case) {
    hints_change_no_answer(&case, lapsed, |claim| Some(complete(claim, "receipt"))).await;
    hints_change_no_answer(&case, lapsed, |claim| Some(by_owner(claim, Change::Delete))).await;

    let first = case.claimed(lapsed).await;
    case.a.apply(&by_owner(&first, Change::Delete)).await;
    case.a.win(Claim { owner: idem_core::Token::random(), ..first.clone() }).await;
    for condition in every_condition(first.owner) {
        for change in every_change(&first) {
            case.expect_refused(&hinted(&first, when(&first, condition, change))).await;
        }
    }
}
