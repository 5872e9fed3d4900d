//! What a claim stores, and what it finds.

use super::case::Case;
use crate::{
    calls::{checkpoint, complete, hold, lapsed, live, takeover},
    model::Shape,
    waiting::LONG,
};
use idem_core::{Claim, Fingerprint, Hold, Token};

pub async fn an_unused_key_holds_nothing(case: Case) {
    case.done("a neighbour's response").await;
    let id = case.id();
    assert_eq!(case.a.get(&id).await, None);
    case.b.win(live(&id)).await;
}

pub async fn a_first_claim_is_stored_for_every_handle(case: Case) {
    // Zeros and high bytes are what padding and character sets damage.
    let patterned = |byte| {
        let (fingerprint, owner) = (Fingerprint([byte; 32]), Token([byte; 16]));
        Claim { fingerprint, owner, ..live(&case.id()) }
    };
    for claim in [live(&case.id()), lapsed(&case.id()), patterned(0), patterned(32), patterned(255)]
    {
        let claim = case.a.win(claim).await;
        for handle in [&case.b, &case.a] {
            assert_eq!(handle.shape(&claim.id).await, Some(Shape::of(&claim)));
        }
    }
}

pub async fn a_later_claim_finds_the_record_and_leaves_it_alone(case: Case) {
    let resumed = case.claimed(live).await;
    let terms = Hold { checkpoint: Some("step 1".into()), released: true, ..takeover(&resumed) };
    case.a.apply(&hold(&resumed, terms)).await;

    for first in [case.claimed(live).await, resumed, case.done("receipt").await] {
        let before = case.a.record(&first.id).await;
        for fingerprint in [first.fingerprint, Fingerprint(rand::random())] {
            let later = Claim::new(first.id.clone(), fingerprint, 10 * LONG, 10 * LONG);
            let found = case.b.claim(&later).await.map(Shape::from);
            assert_eq!(found, Some(before.clone().into()), "a later claim got the wrong answer");
        }
        let after = case.a.record(&first.id).await;
        assert!(after.expires_in < Some(3 * LONG), "a claim that lost extended {after:?}");
        assert_eq!(Shape::from(after), before.into(), "a claim that lost changed the record");
    }
}

pub async fn a_lapsed_claim_still_holds_its_key(case: Case) {
    let first = case.claimed(lapsed).await;
    let retry = Claim { fingerprint: first.fingerprint, ..live(&first.id) };
    assert_eq!(case.b.claim(&retry).await.map(Shape::from), Some(Shape::of(&first)));
    assert_eq!(case.b.shape(&first.id).await, Some(Shape::of(&first)));
}

pub async fn a_repeated_claim_finds_its_own_record(case: Case) {
    let claim = case.claimed(live).await;
    assert_eq!(case.b.claim(&claim).await.map(Shape::from), Some(Shape::of(&claim)));

    for update in [hold(&claim, checkpoint(&claim, "step 1")), complete(&claim, "receipt")] {
        case.a.apply(&update).await;
        let held = case.a.shape(&claim.id).await;
        assert_eq!(case.b.claim(&claim).await.map(Shape::from), held, "a late copy of the claim");
        assert_eq!(case.a.shape(&claim.id).await, held, "a late copy of the claim was stored");
    }
}
