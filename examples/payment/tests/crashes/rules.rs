use crate::world::{World, until};
use payment::process::ShopProcess;
use reqwest::StatusCode;

const NO_RECONCILER: &str = "--no-reconciler";

pub async fn a_retry_finishes_a_checkout_that_was_killed_at_any_step(world: &World) {
    let left_behind = [
        ("order-written", 0, 0),
        ("order-committed", 1, 0),
        ("charged", 1, 1),
        ("handed-off", 1, 1),
    ];
    for (step, orders, charges) in left_behind {
        let case = world.case().await;
        case.kill_checkout_at(step).await;
        let shop = case.start(NO_RECONCILER).await;
        assert_eq!(
            (case.paid(&shop).await.len(), case.provider.charges().len()),
            (orders, charges)
        );

        assert_eq!(case.checkout(&shop).await.0, StatusCode::ACCEPTED);
        case.call_back(&shop).await;
        case.assert_finished(&shop).await;
    }
}

pub async fn a_callback_that_was_killed_at_any_step_pays_once(world: &World) {
    for (step, paid) in [("payment-written", 0), ("payment-committed", 1250)] {
        let case = world.case().await;
        let call_back = async |shop: &ShopProcess| {
            assert_eq!(case.checkout(shop).await.0, StatusCode::ACCEPTED);
            case.provider.call_back(shop).await.expect_err("the process was to die first");
        };
        case.kill_at(step, NO_RECONCILER, call_back).await;
        let shop = case.start(NO_RECONCILER).await;
        assert_eq!(case.paid(&shop).await, [paid]);

        case.call_back(&shop).await;
        assert_eq!(case.paid(&shop).await, [1250]);
        case.assert_finished(&shop).await;
    }
}

pub async fn the_reconciler_finishes_an_order_whose_client_never_returns(world: &World) {
    for step in ["order-committed", "charged", "handed-off"] {
        let case = world.case().await;
        case.kill_checkout_at(step).await;
        let shop = case.start("--hand-off-ms 250").await;
        case.settle().await;
        case.wait_until_paid(&shop).await;
        case.assert_finished(&shop).await;
    }
}

pub async fn a_reconciler_that_was_killed_at_any_step_is_followed_by_another(world: &World) {
    for step in ["charged", "payment-written", "payment-committed"] {
        let case = world.case().await;
        case.kill_checkout_at("order-committed").await;
        case.kill_at(step, "--hand-off-ms 250", async |_| case.settle().await).await;
        let shop = case.start("").await;
        case.wait_until_paid(&shop).await;
        case.assert_finished(&shop).await;
    }
}

pub async fn a_retry_finishes_an_order_whose_callback_is_lost(world: &World) {
    let case = world.case().await;
    case.kill_checkout_at("handed-off").await;
    case.settle().await;
    let retry = async |shop: &ShopProcess| case.checkout_is_cut_off(shop).await;
    case.kill_at("payment-written", NO_RECONCILER, retry).await;
    case.assert_finished(&case.start(NO_RECONCILER).await).await;
}

pub async fn a_callback_may_come_before_the_providers_answer(world: &World) {
    let case = world.case().await;
    let (shop, other) = (case.start(NO_RECONCILER).await, case.start(NO_RECONCILER).await);
    let silence = case.provider.answering.write().await;
    let early = async {
        until(async || !case.provider.charges().is_empty()).await;
        case.call_back(&other).await;
        assert_eq!(case.paid(&other).await, [1250]);
        drop(silence);
    };
    let ((status, _), ()) = tokio::join!(case.checkout(&shop), early);
    assert_eq!(status, StatusCode::ACCEPTED);
    case.assert_finished(&shop).await;
}

pub async fn callbacks_at_once_in_two_processes_pay_once(world: &World) {
    let case = world.case().await;
    let (shop, other) = (case.start(NO_RECONCILER).await, case.start(NO_RECONCILER).await);
    assert_eq!(case.checkout(&shop).await.0, StatusCode::ACCEPTED);
    tokio::join!(case.call_back(&shop), case.call_back(&other), case.call_back(&shop));
    case.assert_finished(&shop).await;
}

pub async fn a_callback_may_come_after_the_hand_off_has_lapsed(world: &World) {
    let case = world.case().await;
    let shop = case.start("--no-reconciler --hand-off-ms 1").await;
    // Only a claim that has lapsed is taken over, so the ticket is older than the second attempt.
    for _ in 0..2 {
        assert_eq!(case.checkout(&shop).await.0, StatusCode::ACCEPTED);
    }
    case.call_back(&shop).await;
    assert_eq!(case.paid(&shop).await, [1250]);
    case.assert_finished(&shop).await;
}

pub async fn a_callback_without_the_providers_secret_pays_nothing(world: &World) {
    let case = world.case().await;
    let shop = case.start(NO_RECONCILER).await;
    case.checkout(&shop).await;
    let unsigned = shop.post("/callback").json(&case.provider.charges()[0]);
    assert_eq!(unsigned.send().await.unwrap().status(), StatusCode::UNAUTHORIZED);
    assert_eq!(case.paid(&shop).await, [0]);
}
