//! Calls inside a transaction that the application opened.

use super::case::{Application, Case, Joining, Outcome, restarting};
use crate::{
    calls::{
        checkpoint, complete, every_change, every_condition, hold, lapsed, live, take_over, when,
    },
    model::Shape,
    store::{DRIFT, expect_times, expired, timed},
    waiting::{LONG, PATIENCE, Polling, outlast},
};
use idem_core::{Claim, Claimed, Condition, JoinStore, StoreErrorKind};

/// What the claim found, or `None` if it won.
pub(super) async fn claim_in<F: Joining>(
    case: &Case<F>,
    open: &mut F::Connection,
    claim: &Claim,
) -> Outcome<Option<Shape>> {
    let mut polling = Polling::until("`claim_in` stops answering `Busy`");
    loop {
        match case.stores[0].claim_in(open, claim, PATIENCE).await? {
            Claimed::Won(()) => return Ok(None),
            Claimed::Found(record) => return Ok(Some(record.into())),
            Claimed::Busy => polling.pause().await,
        }
    }
}

/// An application's transaction that has written one effect and won the claim.
pub(super) async fn holding<F: Joining>(case: &Case<F>, claim: &Claim) -> Outcome<Application<F>> {
    let mut open = case.transaction(0).await?;
    case.write(&mut open, &claim.id, 0).await?;
    assert_eq!(claim_in(case, &mut open, claim).await?, None, "the key should be free");
    Ok(open)
}

/// Completes the claim and commits.
pub(super) async fn finish<F: Joining>(
    case: &Case<F>,
    mut open: Application<F>,
    claim: &Claim,
) -> Outcome {
    let applied = case.stores[0].update_in(&mut open, &complete(claim, "receipt")).await?;
    assert!(applied, "the owner's completion was refused");
    open.commit().await
}

pub async fn a_connection_outside_a_transaction_is_refused(case: Case<impl Joining>) -> Outcome {
    let (store, first, new) = (&case.stores[0], case.claimed(live).await, live(&case.id()));
    let mut connection = case.connect(0).await?;
    for ending in 0..3 {
        let answers = [
            store.claim_in(&mut connection, &new, LONG).await.map(drop),
            store.get_in(&mut connection, &first.id).await.map(drop),
            store.update_in(&mut connection, &complete(&first, "receipt")).await.map(drop),
        ];
        let kinds = answers.map(|answer| answer.map_err(|error| error.kind()));
        assert_eq!(kinds, [Err(StoreErrorKind::NotInTransaction); 3]);
        // A transaction that has ended is no better than none.
        case.fixture.begin(&mut connection).await?;
        match ending {
            0 => case.fixture.commit(&mut connection).await?,
            _ => case.fixture.rollback(&mut connection).await?,
        }
    }
    assert_eq!(case.b.shape(&first.id).await, Some(Shape::of(&first)));
    case.expect_no_trace(&new.id).await
}

pub async fn nothing_shows_until_the_application_commits(case: Case<impl Joining>) -> Outcome {
    let claim = live(&case.id());
    let (mut open, update) = (holding(&case, &claim).await?, complete(&claim, &b"\0ok\xff"[..]));
    assert!(case.stores[0].update_in(&mut open, &update).await?);
    assert_eq!(case.b.get(&claim.id).await, None, "the record shows before the commit");
    assert_eq!(case.effects(&claim.id).await?, 0, "a write shows before the commit");

    open.commit().await?;
    assert_eq!(case.b.shape(&claim.id).await, Shape::of(&claim).after(&update.change));
    assert_eq!(case.effects(&claim.id).await?, 1, "the application's write is gone");
    Ok(())
}

pub async fn the_applications_rollback_frees_the_key(case: Case<impl Joining>) -> Outcome {
    for completed in [false, true] {
        let claim = live(&case.id());
        let mut open = holding(&case, &claim).await?;
        if completed {
            assert!(case.stores[0].update_in(&mut open, &complete(&claim, "receipt")).await?);
        }
        open.rollback().await?;
        case.expect_no_trace(&claim.id).await?;
    }
    Ok(())
}

pub async fn the_transaction_stays_usable_after_a_replay(case: Case<impl Joining>) -> Outcome {
    for first in [case.done("receipt").await, case.claimed(live).await, case.claimed(lapsed).await]
    {
        let held = case.b.shape(&first.id).await;
        let mut open = case.transaction(0).await?;
        case.write(&mut open, &first.id, 0).await?;
        assert_eq!(claim_in(&case, &mut open, &live(&first.id)).await?, held);
        case.write(&mut open, &first.id, 1).await?;
        assert_eq!(case.effects(&first.id).await?, 0, "the replay ended the transaction");
        open.commit().await?;
        assert_eq!(case.effects(&first.id).await?, 2, "a write around the replay was lost");
        assert_eq!(case.b.shape(&first.id).await, held, "the replay changed the record");
    }
    Ok(())
}

pub async fn a_transaction_sees_its_own_claim_and_updates(case: Case<impl Joining>) -> Outcome {
    let (store, claim) = (&case.stores[0], live(&case.id()));
    let (mut open, mut held) = (holding(&case, &claim).await?, Some(Shape::of(&claim)));
    assert_eq!(store.get_in(&mut open, &case.id()).await?, None);
    for update in [hold(&claim, checkpoint(&claim, "step 1")), complete(&claim, "receipt")] {
        assert_eq!(claim_in(&case, &mut open, &live(&claim.id)).await?, held);
        assert!(store.update_in(&mut open, &update).await?, "{update:?} was refused");
        held = held.and_then(|held| held.after(&update.change));
        assert_eq!(store.get_in(&mut open, &claim.id).await?.map(Shape::from), held);
    }
    open.rollback().await
}

pub async fn a_joined_update_keeps_to_its_condition(case: Case<impl Joining>) -> Outcome {
    let (running, done) = (case.claimed(live).await, case.done("receipt").await);
    let (abandoned, stranger) = (case.claimed(lapsed).await, live(&running.id));
    let (store, mut open) = (&case.stores[0], case.transaction(0).await?);
    let mut refused = vec![(&running, Condition::Lapsed(running.owner))];
    for claim in [&stranger, &done] {
        refused.extend(every_condition(claim.owner).map(|condition| (claim, condition)));
    }
    for (claim, condition) in refused {
        for update in every_change(claim).map(|change| when(claim, condition, change)) {
            assert!(!store.update_in(&mut open, &update).await?, "{update:?} was applied");
        }
    }
    let take = take_over(&abandoned);
    assert!(store.update_in(&mut open, &take).await?, "a takeover was refused");
    open.commit().await?;

    assert_eq!(case.b.shape(&running.id).await, Some(Shape::of(&running)));
    assert_eq!(case.b.shape(&abandoned.id).await, Shape::of(&abandoned).after(&take.change));
    Ok(())
}

pub async fn a_joined_claim_takes_an_expired_key_afresh(case: Case<impl Joining>) -> Outcome {
    for round in 0..12 {
        let new = live(&expired(&case, round).await.id);
        restarting(|| async {
            let mut open = case.transaction(0).await?;
            assert_eq!(case.stores[0].get_in(&mut open, &new.id).await?, None);
            assert_eq!(claim_in(&case, &mut open, &new).await?, None, "the key should be free");
            open.commit().await
        })
        .await?;
        assert_eq!(case.b.shape(&new.id).await, Some(Shape::of(&new)));
    }
    Ok(())
}

pub async fn times_start_at_the_call_however_old_the_transaction_is(
    case: Case<impl Joining>,
) -> Outcome {
    let claim = live(&case.id());
    let open = holding(&case, &claim).await?;
    outlast(5 * DRIFT).await;
    let mut finished = Ok(());
    let written = timed(async { finished = finish(&case, open, &claim).await }).await;
    finished?;
    expect_times(&case, &claim.id, &written, None, LONG).await;
    Ok(())
}

pub async fn a_joined_call_leaves_the_lock_wait_as_it_was(case: Case<impl Joining>) -> Outcome {
    let (session, done) = (case.session().await?, case.done("receipt").await);
    let mut open = case.transaction(0).await?;
    for wait in [std::time::Duration::ZERO, 17 * DRIFT, LONG] {
        for id in [&case.id(), &done.id] {
            let answer = case.stores[0].claim_in(&mut open, &live(id), wait).await?;
            assert_eq!(case.fixture.session(&mut open).await?, session, "after {answer:?}");
        }
    }
    open.commit().await?;
    case.expect_clean_pool(&session).await
}
