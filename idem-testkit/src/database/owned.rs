//! Transactions that the store opens with a claim.

use super::case::{Case, Outcome, Owning, commit, is_conflict};
use crate::{
    Faults, FaultyStore,
    calls::{checkpoint, complete, engine, fleeting, fresh, hold, lapsed, live, renewal, request},
    model::{Body, Shape},
    store::{DRIFT, expect_times, expired, timed},
    waiting::{LONG, outlast},
};
use idem_core::{Begin, Claim, Error, StoreErrorKind, StoreTransaction};
use std::time::Duration;

pub async fn the_writes_and_the_response_commit_together(case: Case<impl Owning>) -> Outcome {
    let claim = live(&case.id());
    let open = case.working(&claim).await?;
    assert_eq!(case.b.get(&claim.id).await, None, "the claim shows before its commit");
    assert_eq!(case.effects(&claim.id).await?, 0, "a write shows before its commit");

    let update = complete(&claim, &b"\0receipt\xff"[..]);
    commit(open, &update).await?;
    assert_eq!(case.b.shape(&claim.id).await, Shape::of(&claim).after(&update.change));
    assert_eq!(case.effects(&claim.id).await?, 1, "the write was not committed");
    Ok(())
}

pub async fn a_rollback_undoes_the_writes_and_frees_the_key(case: Case<impl Owning>) -> Outcome {
    let (session, claim) = (case.session().await?, live(&case.id()));
    case.working(&claim).await?.rollback().await?;
    case.expect_no_trace(&claim.id).await?;
    case.expect_clean_pool(&session).await
}

pub async fn a_dropped_transaction_leaves_neither_write_nor_key(
    case: Case<impl Owning>,
) -> Outcome {
    let (session, claim) = (case.session().await?, live(&case.id()));
    drop(case.working(&claim).await?);
    case.expect_no_trace(&claim.id).await?;
    case.expect_clean_pool(&session).await
}

pub async fn a_refused_commit_commits_nothing(case: Case<impl Owning>) -> Outcome {
    let session = case.session().await?;
    for turn in 0..2 {
        let claim = live(&case.id());
        let stranger = live(&claim.id);
        let updates = [complete(&stranger, "receipt"), hold(&stranger, checkpoint(&stranger, "1"))];
        let committed = case.working(&claim).await?.commit(&updates[turn]).await?;
        assert!(!committed, "a stranger's update was committed");
        case.expect_no_trace(&claim.id).await?;
    }
    case.expect_clean_pool(&session).await
}

pub async fn a_claim_that_loses_leaves_nothing_open(case: Case<impl Owning>) -> Outcome {
    let session = case.session().await?;
    let (running, abandoned) = (case.claimed(live).await, case.claimed(lapsed).await);
    for first in [&running, &abandoned, &case.done("receipt").await, &case.done("").await] {
        let found = case.begin(0, &live(&first.id)).await?.err().map(Shape::from);
        assert_eq!(found, case.b.shape(&first.id).await, "`begin` should find the record");
    }
    // A lock that the loser kept would block the owner here.
    case.b.apply(&complete(&running, "receipt")).await;
    case.expect_clean_pool(&session).await
}

pub async fn undo_removes_the_writes_and_keeps_the_claim(case: Case<impl Owning>) -> Outcome {
    let claim = live(&case.id());
    let mut open = case.working(&claim).await?;
    open.undo().await?;
    case.write(&mut open, &claim.id, 1).await?;
    open.undo().await?;
    case.write(&mut open, &claim.id, 2).await?;
    commit(open, &complete(&claim, "declined")).await?;

    assert_eq!(case.effects(&claim.id).await?, 1, "only the write after `undo` should stand");
    assert_eq!(case.b.body(&claim.id).await, Some(Body::Done("declined".into())));
    Ok(())
}

pub async fn the_applications_unique_violation_is_its_own_error(
    case: Case<impl Owning>,
) -> Outcome {
    let request = request(&case.id(), 100);
    let mut open = fresh(case.engine(0).begin::<String>(&request).await?);
    case.write(&mut open, request.id(), 0).await?;
    match case.write(&mut open, request.id(), 0).await {
        Err(error) if is_conflict(&error) => return Err(error),
        repeated => assert!(repeated.is_err(), "the fixture's table has no unique constraint"),
    }
    open.reject("duplicate order".to_owned()).await?;

    assert_eq!(case.effects(request.id()).await?, 0, "a rejected request left a write");
    let retry = case.engine(1).begin::<String>(&request).await?;
    assert!(matches!(&retry, Begin::Replay(it) if it == "duplicate order"), "got {retry:?}");
    Ok(())
}

pub async fn an_expired_key_is_claimed_afresh_in_a_transaction(case: Case<impl Owning>) -> Outcome {
    for round in 0..12 {
        let new = live(&expired(&case, round).await.id);
        let open = super::case::restarting(|| case.working(&new)).await?;
        if round % 2 == 0 {
            open.rollback().await?;
            case.expect_no_trace(&new.id).await?;
        } else {
            let update = hold(&new, renewal(&new));
            commit(open, &update).await?;
            assert_eq!(case.b.shape(&new.id).await, Some(Shape::of(&new)));
        }
    }
    Ok(())
}

pub async fn a_purge_spares_a_key_that_a_transaction_has_claimed_again(
    case: Case<impl Owning>,
) -> Outcome {
    let old = case.claimed(fleeting).await;
    outlast(old.retention).await;
    let new = live(&old.id);
    let open = case.working(&new).await?;
    let purger = case.b.clone();
    let purging = tokio::spawn(async move { purger.purge(10_000).await });
    outlast(DRIFT).await;
    commit(open, &complete(&new, "receipt")).await?;
    crate::runner::finished(purging).await;
    assert_eq!(case.b.body(&new.id).await, Some(Body::Done("receipt".into())));
    Ok(())
}

pub async fn times_start_at_the_commit_however_long_the_transaction_took(
    case: Case<impl Owning>,
) -> Outcome {
    for lease in [None, Some(LONG)] {
        // The first lease is over before the commit, which must not matter.
        let claim = Claim { lease: Duration::from_millis(50), ..live(&case.id()) };
        let open = case.working(&claim).await?;
        outlast(5 * DRIFT).await;
        let update = match lease {
            None => complete(&claim, "receipt"),
            Some(_) => hold(&claim, checkpoint(&claim, "step 1")),
        };
        let mut committed = Ok(());
        let written = timed(async { committed = commit(open, &update).await }).await;
        committed?;
        expect_times(&case, &claim.id, &written, lease, LONG).await;
    }
    Ok(())
}

pub async fn the_applications_statements_run_under_its_own_settings(
    case: Case<impl Owning>,
) -> Outcome {
    let (session, claim) = (case.session().await?, live(&case.id()));
    let mut open = case.working(&claim).await?;
    assert_eq!(case.fixture.session(&mut open).await?, session, "after `begin`");
    open.undo().await?;
    assert_eq!(case.fixture.session(&mut open).await?, session, "after `undo`");
    commit(open, &hold(&claim, checkpoint(&claim, "step 1"))).await?;

    let mut open = super::phases::phase(&case, &hold(&claim, checkpoint(&claim, "2"))).await?;
    assert_eq!(case.fixture.session(&mut open).await?, session, "after `begin_with`");
    commit(open, &complete(&claim, "receipt")).await?;
    case.expect_clean_pool(&session).await
}

pub async fn a_nested_transaction_does_not_commit_the_claim(case: Case<impl Owning>) -> Outcome {
    let claim = live(&case.id());
    let mut open = case.working(&claim).await?;
    case.fixture.begin(&mut open).await?;
    case.write(&mut open, &claim.id, 1).await?;
    case.fixture.commit(&mut open).await?;
    open.rollback().await?;
    case.expect_no_trace(&claim.id).await
}

pub async fn a_retry_settles_a_commit_whose_reply_was_lost(case: Case<impl Owning>) -> Outcome {
    let request = request(&case.id(), 100);
    let idem = engine(FaultyStore::new(case.stores[0].clone(), 0, Faults::NONE), |it| it);
    let mut open = fresh(idem.begin::<u32>(&request).await?);
    case.write(&mut open, request.id(), 0).await?;
    idem.store().set_faults(Faults::NONE.lost_replies(1.0));
    match open.commit(1).await {
        Err(Error::Store(error)) if error.kind() == StoreErrorKind::CommitUnknown => {}
        other => return other.map(|_| panic!("the commit should have had no reply")),
    }

    let retry = case.engine(1).begin::<u32>(&request).await?;
    assert!(matches!(retry, Begin::Replay(1)), "a retry got {retry:?}");
    assert_eq!(case.effects(request.id()).await?, 1);
    Ok(())
}
