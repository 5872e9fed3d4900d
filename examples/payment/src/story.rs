//! Two checkouts, each cut short by `kill -9` just after the card was charged.

use idem_core::BoxError;
use payment::{process::ShopProcess, provider::Provider};
use std::{env, time::Duration};
use tokio::time::{sleep, timeout};

pub async fn tell() -> Result<(), BoxError> {
    let (directory, provider) = (tempfile::tempdir()?, Provider::start().await?);
    let database = format!("sqlite:{}/shop.db?mode=rwc", directory.path().display());
    let start = async |options: &str| {
        let options = format!("--lease-ms 500 {options}");
        ShopProcess::start(&env::current_exe()?, &database, &provider, &options).await
    };
    let crash = async |customer| {
        let shop = start("--stop-at charged").await?;
        let (_, killed) = tokio::join!(shop.checkout(customer), shop.kill_at_its_step());
        println!("Customer {customer} checks out. The card is charged, and the shop is killed.");
        killed
    };

    crash(1).await?;
    let shop = start("--no-reconciler").await?;
    println!("  A retry resumes in a new process: {}", shop.checkout(1).await?.0);
    let other = start("--no-reconciler").await?;
    let (first, second) = (provider.call_back(&other).await?, provider.call_back(&other).await?);
    println!("  The provider calls a third process back, twice: {first}, {second}");
    let (status, receipt) = shop.checkout(1).await?;
    println!("  Another retry: {status} {receipt}");

    crash(2).await?;
    provider.settle();
    println!("  The customer never returns, and the callback is lost.");
    let shop = start("").await?;
    let paid = async {
        while shop.orders(2).await?.iter().all(|order| order.paid == 0) {
            sleep(Duration::from_millis(50)).await;
        }
        reqwest::Result::Ok(())
    };
    timeout(Duration::from_secs(60), paid).await??;
    println!("  The reconciler asks the provider, and finishes the order.");

    let orders = Vec::from_iter(shop.orders(1).await?.into_iter().chain(shop.orders(2).await?));
    let charges = provider.charges();
    let charged: i64 = charges.iter().map(|charge| charge.cents).sum();
    let booked: i64 = orders.iter().map(|order| order.paid).sum();
    let (orders, charges) = (orders.len(), charges.len());
    println!("{orders} orders and {charges} charges: {charged} cents charged, {booked} booked.");
    Ok(())
}
