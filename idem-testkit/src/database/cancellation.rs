//! Every operation is dropped at each of its await points in turn. Afterwards the pool holds no
//! open transaction, no lock and no changed setting.

use super::{
    case::{Case, Joining, Outcome, Owning, restarting},
    fixture::Fixture,
    phases::{fenced, phase},
};
use crate::{
    calls::{complete, hold, live, renewal},
    model::Body,
    store::expired,
    waiting::{LONG, cancel_at},
};
use idem_core::{IdempotencyStore, JoinStore, StoreError, StoreTransaction, TransactionalStore};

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
        let ended = [
            ends(point, store.claim(&reused)).await?,
            ends(point, store.claim(&live(&first.id))).await?,
            ends(point, store.update(&renew)).await?,
            ends(point, store.get(&first.id)).await?,
            ends(point, store.purge(1)).await?,
            ends(point, store.claims(None, 1)).await?,
        ];
        case.b.claim(&live(&reused.id)).await;
        case.b.apply(&renew).await;
        Ok(ended == [true; 6])
    })
    .await
}

pub async fn a_cancelled_joined_call_leaves_nothing_after_the_rollback(
    case: Case<impl Joining>,
) -> Outcome {
    let (case, store, first) = (&case, &case.stores[0], &case.claimed(live).await);
    at_every_point(case, |point| async move {
        let (new, mut ended) = (live(&case.id()), true);
        for call in 0..4 {
            let mut open = case.transaction(0).await?;
            case.write(&mut open, &new.id, 0).await?;
            ended &= match call {
                0 => ends(point, store.claim_in(&mut open, &new, LONG)).await?,
                1 => ends(point, store.claim_in(&mut open, &live(&first.id), LONG)).await?,
                2 => ends(point, store.update_in(&mut open, &complete(first, "receipt"))).await?,
                _ => ends(point, store.get_in(&mut open, &first.id)).await?,
            };
            // The driver can report the dropped statement's failure here, so it gets another try.
            if case.fixture.rollback(&mut open).await.is_err() {
                open.rollback().await?;
            } else {
                open.ended();
            }
        }
        case.expect_no_trace(&new.id).await?;
        case.b.apply(&hold(first, renewal(first))).await;
        Ok(ended)
    })
    .await
}
