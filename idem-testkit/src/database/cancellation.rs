//! Every operation is dropped at each of its await points in turn. Afterwards the pool holds no
//! open transaction, no lock and no changed setting.

use super::{
    case::{Application, Case, Joining, Outcome, Owning, restarting},
    fixture::Fixture,
    phases::{fenced, phase},
};
use crate::{
    calls::{complete, hold, live, renewal},
    model::Body,
    store::{DRIFT, expired},
    waiting::{LONG, cancel_at, promptly},
};
use idem_core::{IdempotencyStore, JoinStore, StoreError, StoreTransaction, TransactionalStore};
use std::time::Duration;
use tokio::time::timeout;

/// Runs `attempt` with each point until it says that its operation ended uncancelled.
async fn at_every_point<R: Future<Output = Outcome<bool>>>(
    case: &Case<impl Fixture>,
    attempt: impl Fn(u32) -> R,
) -> Outcome {
    let session = case.session().await?;
    // It also opens every connection, so that the points are the operation's and not a login's.
    case.expect_clean_pool(&session).await?;
    for point in 0.. {
        let ended = restarting(|| attempt(point)).await?;
        restarting(|| case.expect_clean_pool(&session)).await?;
        if ended {
            break;
        }
    }
    Ok(())
}

/// Whether the call ended before the point. What it returned is dropped.
async fn ends<T>(point: u32, call: impl Future<Output = Result<T, StoreError>>) -> Outcome<bool> {
    Ok(cancel_at(point, call).await.transpose()?.is_some())
}

/// As [`ends`], for a call that a lock may block. It is dropped in that wait at the latest.
async fn ends_or_blocks<T>(
    point: u32,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Outcome<bool> {
    timeout(3 * DRIFT, ends(point, call)).await.unwrap_or(Ok(true))
}

pub async fn a_cancelled_begin_leaves_nothing_behind(case: Case<impl Owning>) -> Outcome {
    at_every_point(&case, |point| {
        let case = &case;
        async move {
            let (new, reused) = (live(&case.id()), live(&expired(case, 0).await.id));
            let mut ended = true;
            for claim in [new, reused] {
                ended &= ends(point, case.stores[0].begin(&claim)).await?;
                case.expect_no_trace(&claim.id).await?;
            }
            Ok(ended)
        }
    })
    .await
}

pub async fn a_cancelled_duplicate_leaves_nothing_behind(case: Case<impl Owning>) -> Outcome {
    let (case, first) = (&case, &case.claimed(live).await);
    at_every_point(case, |point| async move {
        let ended = ends(point, case.stores[0].begin(&live(&first.id))).await?;
        case.b.apply(&hold(first, renewal(first))).await;
        Ok(ended)
    })
    .await
}

pub async fn a_call_that_is_cancelled_behind_a_lock_leaves_nothing_behind(
    case: Case<impl Owning>,
) -> Outcome {
    let (case, claim) = (&case, &case.claimed(live).await);
    at_every_point(case, |point| async move {
        let new = live(&case.id());
        let first = case.begin(1, &new).await?.expect("the key should be free");
        let mut ended = ends_or_blocks(point, case.stores[0].begin(&live(&new.id))).await?;
        first.rollback().await?;
        case.expect_no_trace(&new.id).await?;

        let first = case.stores[1].begin_with(&fenced(claim).0).await?.expect("it should apply");
        ended &= ends_or_blocks(point, case.stores[0].begin_with(&fenced(claim).0)).await?;
        first.rollback().await?;
        case.b.apply(&hold(claim, renewal(claim))).await;
        Ok(ended)
    })
    .await
}

pub async fn a_cancelled_phase_leaves_nothing_behind(case: Case<impl Owning>) -> Outcome {
    let (case, claim) = (&case, &case.claimed(live).await);
    at_every_point(case, |point| async move {
        let ended = ends(point, case.stores[0].begin_with(&fenced(claim).0)).await?;
        case.b.apply(&hold(claim, renewal(claim))).await;
        Ok(ended)
    })
    .await
}

pub async fn a_cancelled_undo_or_rollback_leaves_nothing_behind(
    case: Case<impl Owning>,
) -> Outcome {
    let case = &case;
    at_every_point(case, |point| async move {
        let (undone, rolled_back) = (live(&case.id()), live(&case.id()));
        let mut open = case.working(&undone).await?;
        let mut ended = ends(point, open.undo()).await?;
        drop(open);
        case.expect_no_trace(&undone.id).await?;

        ended &= ends(point, case.working(&rolled_back).await?.rollback()).await?;
        case.expect_no_trace(&rolled_back.id).await?;
        Ok(ended)
    })
    .await
}

pub async fn a_cancelled_commit_commits_everything_or_nothing(case: Case<impl Owning>) -> Outcome {
    let case = &case;
    at_every_point(case, |point| async move {
        let claim = live(&case.id());
        let update = complete(&claim, "receipt");
        let mut ended = ends(point, case.working(&claim).await?.commit(&update)).await?;
        // This waits for the transaction's lock, so its fate is settled afterwards.
        let found = case.b.claim(&live(&claim.id)).await.map(crate::model::Shape::from);
        match (found.map(|shape| shape.body), case.effects(&claim.id).await?) {
            (None, 0) | (Some(Body::Done(_)), 1) => {}
            (body, writes) => panic!("at point {point}, {writes} writes stand with {body:?}"),
        }

        let claim = case.claimed(live).await;
        let open = phase(case, &fenced(&claim).0).await?;
        ended &= ends(point, open.commit(&complete(&claim, "by a replaced token"))).await?;
        case.b.apply(&hold(&claim, renewal(&claim))).await;
        assert_eq!(case.effects(&claim.id).await?, 0, "a refused commit kept its write");
        Ok(ended)
    })
    .await
}

pub async fn a_cancelled_call_on_the_pool_leaves_nothing_behind(
    case: Case<impl Fixture>,
) -> Outcome {
    let (case, store, first) = (&case, &case.stores[0], &case.claimed(live).await);
    at_every_point(case, |point| async move {
        let (reused, renew) = (live(&expired(case, 0).await.id), hold(first, renewal(first)));
        let (new, finished) = (live(&case.id()), case.claimed(live).await);
        let ended = [
            ends(point, store.claim(&new)).await?,
            ends(point, store.update(&complete(&finished, "receipt"))).await?,
            ends(point, store.claim(&reused)).await?,
            ends(point, store.claim(&live(&first.id))).await?,
            ends(point, store.update(&renew)).await?,
            ends(point, store.get(&first.id)).await?,
            ends(point, store.purge(1)).await?,
            ends(point, store.claims(None, 1)).await?,
        ];
        for claim in [&new, &finished, &reused] {
            case.b.claim(&live(&claim.id)).await;
        }
        case.b.apply(&renew).await;
        Ok(ended == [true; 8])
    })
    .await
}

pub async fn a_cancelled_joined_call_leaves_nothing_after_the_rollback<F: Joining>(
    case: Case<F>,
) -> Outcome {
    let (case, store, first) = (&case, &case.stores[0], &case.claimed(live).await);
    at_every_point(case, |point| async move {
        let (new, mut ended) = (live(&case.id()), true);
        let reused = live(&expired(case, 0).await.id);
        let (duplicate, update) = (live(&first.id), complete(first, "receipt"));
        for kind in 0..5 {
            let call = async |open: &mut F::Connection| match kind {
                0 => store.claim_in(open, &new, LONG).await.map(drop),
                1 => store.claim_in(open, &duplicate, LONG).await.map(drop),
                2 => store.claim_in(open, &reused, LONG).await.map(drop),
                3 => store.update_in(open, &update).await.map(drop),
                _ => store.get_in(open, &first.id).await.map(drop),
            };
            let mut open = case.transaction(0).await?;
            if !case.fixture.survives_a_dropped_prepare() {
                call(&mut open).await?;
                case.fixture.rollback(&mut open).await?;
                case.fixture.begin(&mut open).await?;
            }
            case.write(&mut open, &new.id, 0).await?;
            ended &= ends(point, call(&mut open)).await?;
            roll_back(case, open).await?;
        }
        case.expect_no_trace(&new.id).await?;
        case.expect_no_trace(&reused.id).await?;
        case.b.apply(&hold(first, renewal(first))).await;

        // Behind a single writer, a second transaction cannot even open.
        if !case.fixture.single_writer() {
            let (claim, mut holder) = (live(&case.id()), case.transaction(1).await?);
            drop(case.stores[1].claim_in(&mut holder, &claim, LONG).await?);
            let (rival, mut open) = (live(&claim.id), case.transaction(0).await?);
            let wait = Duration::from_millis(500);
            ended &= ends_or_blocks(point, store.claim_in(&mut open, &rival, wait)).await?;
            // The lock outlasts the wait, so the dropped statement fails with nobody to see it.
            roll_back(case, open).await?;
            holder.rollback().await?;
            case.expect_no_trace(&claim.id).await?;
        }
        Ok(ended)
    })
    .await
}

/// The driver can report a dropped statement's failure here, so it gets another try.
async fn roll_back<F: Fixture>(case: &Case<F>, mut open: Application<F>) -> Outcome {
    if promptly("the rollback is answered", case.fixture.rollback(&mut open)).await.is_err() {
        return open.rollback().await;
    }
    open.ended();
    Ok(())
}
