//! Duplicates and neighbours of a transaction that the application opened.
//!
//! Each party that can block is a task of its own, so these rules fit blocking drivers too.

use super::{
    case::{Application, Case, Joining, Outcome, restarting},
    joined::{claim_in, finish, holding},
    rivals::{expect_one_result, neighbours},
};
use crate::{
    calls::{complete, completion, fresh, live, request, when},
    model::{Body, Shape},
    runner::{finished, in_parallel},
    store::DRIFT,
    waiting::{LONG, Polling, outlast, promptly},
};
use futures_util::future::join_all;
use idem_core::{Begin, Claimed, Condition, Error, JoinStore, Request, Ticket, Update};
use std::time::Duration;
use tokio::time::Instant;

/// What a caller holds: the key itself, or a ticket for it.
#[derive(Clone)]
enum Right {
    Key(Request),
    Ticket(Ticket),
}

/// Places an order as an application does. The response says whose write was committed.
async fn order<F: Joining>(case: Case<F>, right: Right, caller: i32) -> Outcome<i32> {
    let idem = case.engine(caller as usize);
    let attempt = || async {
        let mut open = case.transaction(caller as usize).await?;
        let begun = match &right {
            Right::Key(request) => idem.claim_in(&mut open, request).await?,
            Right::Ticket(ticket) => idem.claim_ticket_in(&mut open, ticket).await?,
        };
        let response = match begun {
            Begin::Replay(first) => first,
            Begin::Fresh(claim) => {
                case.write(&mut open, claim.attempt().id(), caller).await?;
                outlast(DRIFT / 4).await;
                idem.complete_in(&mut open, claim, caller).await?
            }
        };
        open.commit().await.map(|()| response)
    };
    let mut polling = Polling::until("a duplicate is no longer in progress");
    loop {
        match restarting(attempt).await {
            Err(Error::InProgress) => polling.pause().await,
            outcome => return outcome,
        }
    }
}

/// A transaction whose snapshot, if it has one, is older than the update.
async fn opened_before<F: Joining>(
    case: &Case<F>,
    write: impl Future<Output = ()>,
) -> Outcome<Application<F>> {
    if case.fixture.single_writer() {
        // Nobody else can write once it is open, so its snapshot is never old.
        write.await;
        return case.transaction(0).await;
    }
    let mut open = case.transaction(0).await?;
    case.count(&mut open, &case.id()).await?;
    write.await;
    Ok(open)
}

/// A database may answer an old snapshot with a conflict every time. That is safe, and a restart
/// of the whole rule would only meet it again.
fn or_conflict(outcome: Outcome) -> Outcome {
    outcome.or_else(|error| if super::case::is_conflict(&error) { Ok(()) } else { Err(error) })
}

pub async fn a_claim_finds_a_response_that_is_newer_than_the_snapshot(
    case: Case<impl Joining>,
) -> Outcome {
    let first = live(&case.id());
    let storing = async { case.b.apply(&complete(&case.b.win(first.clone()).await, "ok")).await };
    let mut open = opened_before(&case, storing).await?;
    or_conflict(claim_in(&case, &mut open, &live(&first.id)).await.map(|found| {
        assert_eq!(found.map(|shape| shape.body), Some(Body::Done("ok".into())));
    }))?;
    open.rollback().await
}

pub async fn a_read_sees_the_response_that_made_an_update_fail(
    case: Case<impl Joining>,
) -> Outcome {
    let (store, claim) = (&case.stores[0], case.claimed(live).await);
    let first: Update = complete(&claim, "first");
    let mut open = opened_before(&case, case.b.apply(&first)).await?;
    let late = async {
        let update = when(&claim, Condition::Generation(claim.owner), completion("second"));
        assert!(!store.update_in(&mut open, &update).await?, "a response was replaced");
        let found = store.get_in(&mut open, &claim.id).await?.map(Shape::from);
        assert_eq!(found, Shape::of(&claim).after(&first.change));
        Ok(())
    };
    or_conflict(late.await)?;
    open.rollback().await
}

pub async fn a_blocked_claim_is_busy_after_its_wait(case: Case<impl Joining>) -> Outcome {
    let (session, claim) = (case.session().await?, live(&case.id()));
    let first = holding(&case, &claim).await?;
    if case.fixture.single_writer() {
        // A second transaction cannot even open, so the only rival is a claim on the pool.
        let answer = promptly("it answers", case.b.0.claim(&live(&claim.id))).await?;
        assert!(matches!(answer, Claimed::Busy), "a blocked claim got {answer:?}");
        return finish(&case, first, &claim).await;
    }

    let (other, mut second) = (case.id(), case.transaction(0).await?);
    for (step, wait) in (0..).zip([Duration::ZERO, Duration::from_secs(1)]) {
        case.write(&mut second, &other, step).await?;
        let (started, rival) = (Instant::now(), live(&claim.id));
        let answer = case.stores[0].claim_in(&mut second, &rival, wait).await?;
        let waited = started.elapsed();
        assert!(matches!(answer, Claimed::Busy), "a blocked claim got {answer:?}");
        let about = wait / 2..wait + Duration::from_secs(30);
        assert!(about.contains(&waited), "a wait of {wait:?} took {waited:?}");
        assert_eq!(case.fixture.session(&mut second).await?, session, "after `Busy`");
    }
    second.commit().await?;
    assert_eq!(case.effects(&other).await?, 2, "`Busy` cost the transaction a write");
    finish(&case, first, &claim).await?;
    case.expect_clean_pool(&session).await
}

pub async fn joined_duplicates_commit_one_order(case: Case<impl Joining>) -> Outcome {
    for _ in 0..4 {
        let id = case.id();
        let right = Right::Key(request(&id, 100));
        let answers = in_parallel((0..4).map(|n| order(case.clone(), right.clone(), n))).await;
        expect_one_result(&case, &id, answers).await?;
    }
    Ok(())
}

pub async fn one_of_three_joined_duplicates_runs_after_a_rollback(
    case: Case<impl Joining>,
) -> Outcome {
    let id = case.id();
    let first = holding(&case, &live(&id)).await?;
    let waiting =
        [1, 2, 3].map(|n| tokio::spawn(order(case.clone(), Right::Key(request(&id, 100)), n)));
    outlast(3 * DRIFT).await;
    first.rollback().await?;
    expect_one_result(&case, &id, join_all(waiting.map(finished)).await).await
}

pub async fn a_joined_claim_and_its_duplicate_hold_up_no_other_key(
    case: Case<impl Joining>,
) -> Outcome {
    let (slow, done) = (request(&case.id(), 100), case.done("receipt").await);
    let (idem, mut first) = (case.engine(0), case.transaction(0).await?);
    let claim = fresh(idem.claim_in::<i32>(&mut first, &slow).await?);
    case.write(&mut first, slow.id(), 0).await?;
    let duplicate = tokio::spawn(order(case.clone(), Right::Key(slow.clone()), 1));
    outlast(DRIFT).await;

    assert_eq!(case.b.body(&done.id).await, Some(Body::Done("receipt".into())));
    // Behind a single writer, only reads can go ahead.
    for id in neighbours(slow.id()).iter().filter(|_| !case.fixture.single_writer()) {
        let neighbour = tokio::spawn(order(case.clone(), Right::Key(request(id, 100)), 2));
        promptly("other keys are served", finished(neighbour)).await?;
    }
    // A serializable database may abort it for its neighbours' sake. Then the duplicate runs.
    let mut answers = Vec::new();
    let committing = async {
        let mut first = first;
        idem.complete_in(&mut first, claim, 0).await?;
        first.commit().await.map(|()| answers.push(Ok(0)))
    };
    or_conflict(committing.await)?;
    answers.push(finished(duplicate).await);
    expect_one_result(&case, slow.id(), answers).await
}

pub async fn one_of_many_joined_callbacks_commits_its_writes(case: Case<impl Joining>) -> Outcome {
    let id = case.id();
    let lease = fresh(case.engine(0).claim::<i32>(&request(&id, 100)).await?);
    let right = Right::Ticket(lease.attempt().ticket());
    lease.hand_off(LONG).await?;
    let answers = in_parallel((0..4).map(|n| order(case.clone(), right.clone(), n))).await;
    expect_one_result(&case, &id, answers).await
}
