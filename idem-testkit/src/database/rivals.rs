//! Duplicates and neighbours of a transaction that the store opened.

use super::{
    case::{Case, Outcome, Owning, commit, restarting},
    fixture::Fixture,
};
use crate::{
    calls::{complete, fresh, lapsed, live, request},
    model::Body,
    runner::{finished, in_parallel},
    store::DRIFT,
    waiting::{outlast, promptly},
};
use futures_util::future::join_all;
use idem_core::{
    Begin, Claimed, Error, Id, Idempotency, Request, StoreTransaction, TransactionalStore,
};

/// Checks that the key has one effect, and that every caller was told the same.
pub(super) async fn expect_one_result(
    case: &Case<impl Fixture>,
    id: &Id,
    answers: Vec<Outcome<i32>>,
) -> Outcome {
    let answers: Vec<_> = answers.into_iter().collect::<Outcome<_>>()?;
    assert_eq!(case.effects(id).await?, 1, "exactly one caller's write should be committed");
    assert!(answers.iter().all(|it| *it == answers[0]), "callers were told {answers:?}");
    Ok(())
}

/// The keys that sort just before and just after `id`, where a gap lock would reach.
pub(super) fn neighbours(id: &Id) -> [Id; 2] {
    let key = id.key();
    [&key[..key.len() - 1], &format!("{key}!")].map(|key| Id::new(id.scope(), key).unwrap())
}

/// Places an order as an application does. The response says whose write was committed.
fn order<F: Owning>(
    case: &Case<F>,
    idem: &Idempotency<F::Store>,
    request: &Request,
    caller: i32,
) -> impl Future<Output = Outcome<i32>> + Send + use<F> {
    let (case, idem, request) = (case.clone(), idem.clone(), request.clone());
    async move {
        restarting(|| async {
            match idem.begin(&request).await? {
                Begin::Replay(first) => Ok(first),
                Begin::Fresh(mut open) => {
                    case.write(&mut open, request.id(), caller).await?;
                    outlast(DRIFT / 4).await;
                    open.commit(caller).await
                }
            }
        })
        .await
    }
}

pub async fn a_key_in_an_open_transaction_is_busy(case: Case<impl Owning>) -> Outcome {
    // No lease protects this claim. Its transaction does.
    let (session, claim) = (case.session().await?, lapsed(&case.id()));
    let mut open = case.begin(1, &claim).await?.expect("the key should be free");
    case.write(&mut open, &claim.id, 0).await?;
    let rival = live(&claim.id);
    let begun = promptly("`begin` answers", case.stores[0].begin(&rival)).await?;
    assert!(matches!(begun, Claimed::Busy), "`begin` should answer `Busy`");
    commit(open, &complete(&claim, "receipt")).await?;

    let found = case.begin(0, &rival).await?.err().map(|record| record.owner);
    assert_eq!(found, Some(claim.owner), "`begin` should find the committed record");
    case.expect_clean_pool(&session).await
}

pub async fn a_leased_claim_never_wins_a_key_in_an_open_transaction(
    case: Case<impl Owning>,
) -> Outcome {
    let claim = live(&case.id());
    let open = case.working(&claim).await?;
    let (rival, id) = (case.b.clone(), claim.id.clone());
    let claiming = tokio::spawn(async move { rival.lose(&id).await });
    outlast(2 * DRIFT).await;
    let committed = commit(open, &complete(&claim, "receipt")).await;
    if committed.is_err() {
        claiming.abort();
        return committed;
    }
    let found = crate::model::Shape::from(finished(claiming).await);
    assert_eq!(found.body, Body::Done("receipt".into()));
    Ok(())
}

pub async fn duplicates_on_two_handles_commit_one_order(case: Case<impl Owning>) -> Outcome {
    for round in 0..6 {
        // Callers that share an engine wait in memory. Those that do not meet at the database.
        let (callers, engines) = if round == 0 { (64, 2) } else { (4, 4) };
        let engines: Vec<_> = (0..engines).map(|turn| case.engine(turn)).collect();
        let id = if round < 4 { case.id() } else { crate::store::expired(&case, round).await.id };
        let request = request(&id, 100);
        let orders = (0..callers).zip(engines.iter().cycle());
        let answers = in_parallel(orders.map(|(n, idem)| order(&case, idem, &request, n))).await;
        expect_one_result(&case, &id, answers).await?;
    }
    Ok(())
}

pub async fn one_of_three_waiting_duplicates_runs_after_a_rollback(
    case: Case<impl Owning>,
) -> Outcome {
    let request = request(&case.id(), 100);
    let first = case.working(&live(request.id())).await?;
    let waiting: Vec<_> = (1..=3)
        .map(|caller| tokio::spawn(order(&case, &case.engine(caller as usize), &request, caller)))
        .collect();
    outlast(3 * DRIFT).await;
    first.rollback().await?;
    let answers = promptly("they answer", join_all(waiting.into_iter().map(finished))).await;
    expect_one_result(&case, request.id(), answers).await
}

pub async fn a_waiting_duplicate_with_another_amount_is_a_mismatch(
    case: Case<impl Owning>,
) -> Outcome {
    let (id, idem) = (case.id(), case.engine(0));
    let first = fresh(idem.begin::<i32>(&request(&id, 100)).await?);
    let waiting = [&idem, &case.engine(1)]
        .map(|idem| tokio::spawn(order(&case, idem, &request(&id, 999), 1)));
    outlast(DRIFT).await;
    first.commit(0).await?;
    for answer in join_all(waiting.map(finished)).await {
        assert!(matches!(answer, Err(Error::Mismatch)), "another amount got {answer:?}");
    }
    Ok(())
}

pub async fn a_slow_transaction_and_its_duplicates_hold_up_no_other_key(
    case: Case<impl Owning>,
) -> Outcome {
    let (idem, slow, done) = (case.engine(0), request(&case.id(), 100), case.done("receipt").await);
    let mut first = fresh(case.engine(0).begin::<i32>(&slow).await?);
    case.write(&mut first, slow.id(), 0).await?;
    // Far more duplicates than the pool has connections.
    let storm: Vec<_> = (1..=32).map(|n| tokio::spawn(order(&case, &idem, &slow, n))).collect();
    outlast(DRIFT).await;

    let others = async {
        assert_eq!(case.a.body(&done.id).await, Some(Body::Done("receipt".into())));
        // Behind a single writer, only reads can go ahead.
        for id in neighbours(slow.id()).iter().filter(|_| !case.fixture.single_writer()) {
            order(&case, &idem, &request(id, 100), 0).await?;
        }
        Outcome::Ok(())
    };
    promptly("other keys are served", others).await?;
    first.commit(0).await?;
    expect_one_result(&case, slow.id(), join_all(storm.into_iter().map(finished)).await).await
}
