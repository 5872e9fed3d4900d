//! An order, a provider's call and its callback, through the layer.

use crate::rig::{Ask, Mode, Rig, Store, write};
use axum::{Router, extract::State, http::StatusCode, response::IntoResponse, routing::post};
use idem_core::{Begin, Idempotency, Ticket, sqlite::sqlx};
use idem_http::{Outcome, Phase, Problem, StoredResponse, Tx};
use idem_testkit::Faults;
use std::time::Duration;

const HOUR: Duration = Duration::from_secs(3600);
const PAID: (StatusCode, &str) = (StatusCode::CREATED, "paid");

type Idem = State<Idempotency<Store>>;

async fn hand_off(phase: Phase<Store>) -> Result<impl IntoResponse, Problem> {
    let ticket = phase.attempt().ticket();
    phase.hand_off(HOUR).await?;
    Ok((StatusCode::ACCEPTED, ticket.to_string()))
}

async fn order(mut tx: Tx<Store>) -> Result<Phase<Store>, Problem> {
    if tx.attempt().last_checkpoint::<u32>()?.is_none() {
        write(&mut tx).await;
    }
    Ok(tx.checkpoint(&7).await?)
}

async fn callback(State(idem): Idem, ticket: String) -> Result<(), Problem> {
    if let Begin::Fresh(mut tx) = idem.begin_ticket::<StoredResponse>(&ticket.parse()?).await? {
        sqlx::query("INSERT INTO writes VALUES (2)").execute(&mut *tx).await.unwrap();
        tx.commit(StoredResponse::new(&idem, PAID).await?).await?;
    }
    Ok(())
}

async fn complete(idem: &Idempotency<Store>, ticket: &Ticket) {
    idem.complete_ticket(ticket, StoredResponse::new(idem, PAID).await.unwrap()).await.unwrap();
}

async fn serve(rig: Rig, handler: axum::routing::MethodRouter<Idempotency<Store>>) -> Rig {
    let app = Router::new().route("/", handler.layer(rig.layer.clone()));
    let app = app.route("/callback", post(callback)).with_state(rig.idem.clone());
    rig.serve_app(app).await
}

#[tokio::test]
async fn retries_get_409_until_the_callback_and_then_its_response() {
    let checkout = post(async |tx| hand_off(order(tx).await?).await);
    for (mode, handler, writes) in
        [(Mode::Transactional, checkout, 2), (Mode::Leased, post(hand_off), 1)]
    {
        let rig =
            serve(Rig::new(mode).await.configure(|it| it.wait(Duration::ZERO)), handler).await;
        let first = rig.to("/", "k").answer().await;
        assert_eq!(first.status, 202);
        rig.to("/", "k").answer().await.assert_problem(409, "in-progress");
        for _ in 0..2 {
            let callback = rig.keyless("POST", "/callback").body(first.body.clone());
            callback.answer().await.assert_fresh(200, "");
            rig.to("/", "k").answer().await.assert_replay(201, "paid");
        }
        assert_eq!(rig.count("writes").await, writes);
        let garbled = rig.keyless("POST", "/callback").body(first.body.slice(4..));
        garbled.answer().await.assert_problem(400, "ticket-invalid");
    }
}

#[tokio::test]
async fn a_callback_that_comes_before_the_hand_off_stands() {
    let handler = post(async |State(idem): Idem, tx| {
        let phase = order(tx).await?;
        complete(&idem, &phase.attempt().ticket()).await;
        hand_off(phase).await
    });
    let rig = serve(Rig::new(Mode::Transactional).await, handler).await;
    assert_eq!(rig.to("/", "k").answer().await.status, 202);
    rig.to("/", "k").answer().await.assert_replay(201, "paid");
}

#[tokio::test]
async fn a_callback_that_beats_the_handlers_response_is_the_first_callers_answer_too() {
    let handler = post(async |State(idem): Idem, phase: Phase<Store>| {
        complete(&idem, &phase.attempt().ticket()).await;
        "too late"
    });
    let rig = serve(Rig::new(Mode::Leased).await, handler).await;
    rig.to("/", "k").answer().await.assert_replay(201, "paid");
}

/// The first attempt fails between its two transactions.
async fn two_phases(tx: Tx<Store>) -> Result<StatusCode, Problem> {
    let phase = order(tx).await?;
    if phase.attempt().number() == 1 {
        return Ok(StatusCode::BAD_GATEWAY);
    }
    write(&mut phase.begin().await?).await;
    Ok(StatusCode::CREATED)
}

#[tokio::test]
async fn an_error_after_a_phase_abandons_the_claim() {
    let rig = serve(Rig::new(Mode::Transactional).await, post(two_phases)).await;
    rig.to("/", "k").answer().await.assert_fresh(502, "");
    rig.to("/", "k").answer().await.assert_problem(500, "outcome-unknown");
    assert_eq!(rig.count("writes").await, 1);
}

#[tokio::test]
async fn a_reconciler_finishes_what_a_handler_abandoned() {
    let mut rig = Rig::new(Mode::Leased).await;
    rig.idem = rig.idem.reconcile_with(async |lease| {
        lease.complete(StoredResponse::whole(PAID).await?).await?;
        Ok(())
    });
    let rig = serve(rig, post(async || (Outcome::Unknown, "no reply"))).await;
    rig.to("/", "k").answer().await.assert_fresh(200, "no reply");
    rig.layer.drain().await;
    rig.idem.sweep().await.unwrap();
    rig.to("/", "k").answer().await.assert_replay(201, "paid");
}

#[tokio::test]
async fn a_resumed_attempt_skips_the_phase_that_committed() {
    let rig = Rig::new(Mode::Transactional).await.configure(|it| it.resume(true));
    let rig = serve(rig, post(two_phases)).await;
    rig.to("/", "k").answer().await.assert_fresh(502, "");
    rig.to("/", "k").answer().await.assert_fresh(201, "");
    rig.to("/", "k").answer().await.assert_replay(201, "");
    assert_eq!(rig.count("writes").await, 2);
}

#[tokio::test]
async fn a_refusal_before_a_resumed_handler_is_not_the_orders_response() {
    let guard = async |request: axum::extract::Request, next: axum::middleware::Next| {
        if request.headers().contains_key("x-refuse") {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        next.run(request).await
    };
    let rig = Rig::new(Mode::Transactional).await.configure(|it| it.resume(true));
    let rig = serve(rig, post(two_phases).layer(axum::middleware::from_fn(guard))).await;
    rig.to("/", "k").answer().await.assert_fresh(502, "");
    rig.to("/", "k").header("x-refuse", "1").answer().await.assert_fresh(503, "");
    rig.to("/", "k").answer().await.assert_fresh(201, "");
    assert_eq!(rig.count("writes").await, 2);
}

#[tokio::test]
async fn a_handler_that_hangs_in_its_transaction_is_rolled_back() {
    let hang = post(async |mut tx: Tx<Store>| {
        write(&mut tx).await;
        std::future::pending::<()>().await
    });
    let short = Duration::from_millis(500);
    let rig = Rig::new(Mode::Transactional).await.configure(|it| it.lease(short).max_lease(short));
    let rig = serve(rig, hang).await;
    for _ in 0..2 {
        rig.to("/", "k").answer().await.assert_problem(500, "rolled-back");
    }
    assert_eq!(rig.count("writes").await, 0);
}

#[tokio::test]
async fn a_leased_handler_resumes_from_its_checkpoint() {
    let handler = post(async |phase: Phase<Store>| match phase.attempt().last_checkpoint()? {
        Some(step) => Ok::<_, Problem>((None, String::from_utf8(step).unwrap())),
        None => {
            phase.checkpoint(&b"reserved".to_vec()).await?;
            Ok((Some(Outcome::Unknown), "stopped".to_owned()))
        }
    });
    let rig = serve(Rig::new(Mode::Leased).await.configure(|it| it.resume(true)), handler).await;
    rig.to("/", "k").answer().await.assert_fresh(200, "stopped");
    rig.to("/", "k").answer().await.assert_fresh(200, "reserved");
}

#[tokio::test]
async fn a_leased_error_after_a_checkpoint_leaves_the_key_to_the_callback() {
    let handler = post(async |phase: Phase<Store>| {
        let attempt = phase.attempt().clone();
        if attempt.number() == 1 {
            phase.checkpoint(&7).await.unwrap();
        }
        (StatusCode::SERVICE_UNAVAILABLE, attempt.ticket().to_string())
    });
    let rig = serve(Rig::new(Mode::Leased).await.configure(|it| it.resume(true)), handler).await;
    let ticket = String::from_utf8(rig.to("/", "k").answer().await.body.into()).unwrap();
    rig.to("/", "k").answer().await.assert_fresh(503, &ticket);
    complete(&rig.idem, &ticket.parse().unwrap()).await;
    rig.to("/", "k").answer().await.assert_replay(201, "paid");
}

#[tokio::test]
async fn a_final_error_after_a_phase_is_replayed() {
    let handler = post(async |tx| {
        order(tx).await.map(|_| (StatusCode::PAYMENT_REQUIRED, Outcome::Final, "declined"))
    });
    let rig = serve(Rig::new(Mode::Transactional).await, handler).await;
    rig.to("/", "k").answer().await.assert_fresh(402, "declined");
    rig.to("/", "k").answer().await.assert_replay(402, "declined");
    assert_eq!(rig.count("writes").await, 1);
}

#[tokio::test]
async fn a_failed_step_is_the_answer_even_if_the_handler_ignores_it() {
    let handler = post(async |State(idem): Idem, tx| {
        idem.store().set_faults(Faults::NONE.errors(1.0));
        order(tx).await.unwrap_err();
        StatusCode::CREATED
    });
    let rig = serve(Rig::new(Mode::Transactional).await, handler).await;
    rig.to("/", "k").answer().await.assert_problem(503, "commit-failed");
    assert_eq!(rig.count("writes").await, 0);
}
