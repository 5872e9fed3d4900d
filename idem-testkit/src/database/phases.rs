//! Transactions on a claim that is already committed: later phases and tickets.

use super::case::{Case, Open, Outcome, Owning, commit, restarting};
use crate::{
    calls::{
        checkpoint, complete, completion, engine, every_condition, fresh, hold, lapsed, live,
        renewal, request, take_over, takeover, when,
    },
    model::{Body, Shape},
    runner::{finished, in_parallel},
    store::{DRIFT, expired},
    waiting::{LONG, outlast, promptly},
};
use idem_core::{
    Begin, Change, Claim, Condition, Error, Hold, StoreTransaction, TransactionalStore, Update,
};

/// A transaction of the first store that has applied the update and written one effect.
pub(super) async fn phase<F: Owning>(case: &Case<F>, update: &Update) -> Outcome<Open<F>> {
    let open = case.stores[0].begin_with(update).await?;
    let mut open = open.unwrap_or_else(|| panic!("`begin_with` refused {update:?}"));
    case.write(&mut open, &update.id, 100).await?;
    Ok(open)
}

/// The update that opens a phase under a new token, and the claim as that token holds it.
pub(super) fn fenced(claim: &Claim) -> (Update, Claim) {
    let terms = takeover(claim);
    (hold(claim, terms.clone()), Claim { owner: terms.owner, ..claim.clone() })
}

pub async fn each_phase_commits_its_writes_with_its_checkpoint(case: Case<impl Owning>) -> Outcome {
    let claim = live(&case.id());
    let save = hold(&claim, checkpoint(&claim, "step 1"));
    commit(case.working(&claim).await?, &save).await?;
    let saved = Shape::of(&claim).after(&save.change);
    assert_eq!((case.b.shape(&claim.id).await, case.effects(&claim.id).await?), (saved.clone(), 1));

    let (lock, inside) = fenced(&claim);
    let open = phase(&case, &lock).await?;
    assert_eq!(case.b.shape(&claim.id).await, saved, "a phase shows before its commit");
    commit(open, &complete(&inside, "receipt")).await?;
    assert_eq!(case.b.body(&claim.id).await, Some(Body::Done("receipt".into())));
    assert_eq!(case.effects(&claim.id).await?, 2);
    Ok(())
}

pub async fn a_phase_that_does_not_commit_leaves_the_claim_as_it_was(
    case: Case<impl Owning>,
) -> Outcome {
    let (session, claim) = (case.session().await?, case.claimed(live).await);
    case.a.apply(&hold(&claim, checkpoint(&claim, "step 1"))).await;
    let before = case.b.shape(&claim.id).await;
    for ending in 0..3 {
        let open = phase(&case, &fenced(&claim).0).await?;
        match ending {
            0 => open.rollback().await?,
            1 => drop(open),
            // The phase has replaced this token.
            _ => assert!(!open.commit(&complete(&claim, "receipt")).await?, "it was committed"),
        }
        case.b.apply(&hold(&claim, renewal(&claim))).await;
        assert_eq!(case.b.shape(&claim.id).await, before);
        assert_eq!(case.effects(&claim.id).await?, 0, "the phase's write was committed");
    }
    case.expect_clean_pool(&session).await
}

pub async fn undo_in_a_phase_keeps_its_opening_update(case: Case<impl Owning>) -> Outcome {
    let claim = case.claimed(live).await;
    let (lock, inside) = fenced(&claim);
    let mut open = phase(&case, &lock).await?;
    open.undo().await?;
    commit(open, &complete(&inside, "declined")).await?;
    assert_eq!(case.effects(&claim.id).await?, 0, "`undo` left a write");
    Ok(())
}

pub async fn a_phase_whose_update_is_refused_opens_nothing(case: Case<impl Owning>) -> Outcome {
    let session = case.session().await?;
    let (running, done) = (case.claimed(live).await, case.done("receipt").await);
    let (stranger, absent) = (live(&running.id), live(&case.id()));
    let take = |claim: &Claim, condition| when(claim, condition, Change::Hold(takeover(claim)));

    let mut refused = vec![take_over(&running)];
    for claim in [&stranger, &done, &absent, &expired(&case, 0).await] {
        refused.extend(every_condition(claim.owner).map(|condition| take(claim, condition)));
    }
    for update in refused {
        let open = restarting(|| async { Ok(case.stores[0].begin_with(&update).await?) }).await?;
        assert!(open.is_none(), "`begin_with` applied {update:?}");
    }
    case.expect_applied(&complete(&running, "receipt")).await;
    case.expect_clean_pool(&session).await
}

pub async fn an_open_phase_cannot_be_taken_over(case: Case<impl Owning>) -> Outcome {
    let claim = case.claimed(lapsed).await;
    let (lock, inside) = fenced(&claim);
    let open = phase(&case, &lock).await?;

    let take = take_over(&claim);
    let rival = case.b.0.clone();
    let taking = tokio::spawn(async move { rival.update(&take).await });
    outlast(2 * DRIFT).await;
    let committed = open.commit(&complete(&inside, "receipt")).await;
    // A rival that gives up on the lock has not taken anything either.
    assert!(!finished(taking).await.unwrap_or(false), "the claim was taken over in mid-phase");
    assert!(committed?, "the phase lost its record");
    Ok(())
}

pub async fn a_superseded_attempt_opens_no_phase(case: Case<impl Owning>) -> Outcome {
    let request = request(&case.id(), 100);
    let lease = fresh(case.engine(0).claim::<u32>(&request).await?);
    let record = case.b.record(request.id()).await;
    let heir = Change::Hold(Hold { attempt: 2, ..renewal(&live(request.id())) });
    case.b.apply(&Update::new(request.id().clone(), Condition::Owner(record.owner), heir)).await;
    match lease.begin().await {
        Err(Error::LeaseLost) => Ok(()),
        other => other.map(|open| panic!("a superseded attempt got {open:?}")),
    }
}

pub async fn a_retry_resumes_after_the_last_committed_phase(case: Case<impl Owning>) -> Outcome {
    let request = request(&case.id(), 100);
    let mut first = fresh(case.engine(0).begin::<u32>(&request).await?);
    case.write(&mut first, request.id(), 0).await?;
    let mut second = first.checkpoint(&1).await?.begin().await?;
    case.write(&mut second, request.id(), 1).await?;
    drop(second);

    let resuming = engine(case.stores[1].clone(), |settings| settings.resume(true));
    let retry = promptly("the claim is abandoned", resuming.begin::<u32>(&request)).await?;
    let mut second = fresh(retry);
    assert_eq!(second.attempt().last_checkpoint()?, Some(1));
    case.write(&mut second, request.id(), 1).await?;
    second.commit(7).await?;

    assert_eq!(case.effects(request.id()).await?, 2, "each phase should commit once");
    assert!(matches!(case.engine(0).begin(&request).await?, Begin::Replay(7)));
    Ok(())
}

pub async fn one_of_many_callbacks_commits_its_writes(case: Case<impl Owning>) -> Outcome {
    let request = request(&case.id(), 100);
    let lease = fresh(case.engine(0).claim::<i32>(&request).await?);
    let ticket = lease.attempt().ticket();
    lease.hand_off(LONG).await?;

    let answers = in_parallel((0..4).map(|callback| {
        let (case, ticket) = (case.clone(), ticket.clone());
        async move {
            let idem = case.engine(callback as usize);
            restarting(|| async {
                match idem.begin_ticket(&ticket).await? {
                    Begin::Replay(first) => Ok(first),
                    Begin::Fresh(mut open) => {
                        case.write(&mut open, ticket.id(), callback).await?;
                        open.commit(callback).await
                    }
                }
            })
            .await
        }
    }))
    .await;
    super::rivals::expect_one_result(&case, request.id(), answers).await?;

    let generation = Condition::Generation(case.a.record(request.id()).await.generation);
    case.expect_refused(&Update::new(request.id().clone(), generation, completion("late"))).await;
    Ok(())
}
