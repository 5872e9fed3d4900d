//! The handlers that a schedule runs. They use idem correctly, and fail in every way they can.

use super::{
    ledger::{Ledger, Receipt},
    schedule::{KEYS, LONGEST_DELAY_MS, Mode, World},
};
use crate::rig::{Call, Connection, Idem, Link, ms, request};
use idem_core::{Attempt, Begin, Error, Lease, Settled, Ticket, Transaction};
use parking_lot::MutexGuard;
use std::{future::pending, sync::Arc, time::Duration};
use tokio::time::sleep;

const STARTED: u32 = 1;
const CHARGED: u32 = 2;

#[derive(Clone)]
pub struct Application {
    pub world: Arc<World>,
    pub process: usize,
    pub key: usize,
}

/// The response for the caller, or none if the work failed or waits for a callback.
type Outcome = Result<Option<Receipt>, Error>;

impl Application {
    pub async fn request(self, idem: Idem, cents: u32) {
        self.note("request");
        let outcome = match self.mode() {
            Mode::Leased => self.leased(&idem, cents).await,
            Mode::Transactional if self.world.chance(50) => self.joined(&idem, cents).await,
            Mode::Transactional => self.owned(&idem, cents).await,
            Mode::Phased => self.phased(&idem, cents).await,
        };
        self.answer(cents, outcome);
    }

    fn answer(&self, cents: u32, outcome: Outcome) {
        let event =
            if matches!(outcome, Err(Error::OutcomeUnknown)) { "unknown" } else { "answer" };
        self.world.note(event, (self.process, self.key, &outcome));
        if let Ok(Some(receipt)) = outcome {
            self.world.judge(self.ledger().tell(cents, receipt));
        }
    }

    async fn owned(&self, idem: &Idem, cents: u32) -> Outcome {
        let mut tx = match idem.begin(&request(KEYS[self.key], cents)).await? {
            Begin::Replay(receipt) => return self.replay(receipt),
            Begin::Fresh(tx) => tx,
        };
        if !self.write(&mut tx, "order").await {
            return tx.rollback().await.map(|()| None);
        }
        tx.commit(self.receipt(cents)).await.map(Some)
    }

    async fn joined(&self, idem: &Idem, cents: u32) -> Outcome {
        let mut tx = self.world.database.begin();
        let request = request(KEYS[self.key], cents);
        let claim = match idem.claim_in(&mut tx, &request).await? {
            Begin::Replay(receipt) => return self.replay(receipt),
            Begin::Fresh(claim) => claim,
        };
        if !self.write(&mut tx, "order").await {
            return Ok(None);
        }
        let receipt = idem.complete_in(&mut tx, claim, self.receipt(cents)).await?;
        tx.commit();
        Ok(Some(receipt))
    }

    async fn leased(&self, idem: &Idem, cents: u32) -> Outcome {
        let mut lease = match idem.claim(&request(KEYS[self.key], cents)).await? {
            Begin::Replay(receipt) => return self.replay(receipt),
            Begin::Fresh(lease) => lease,
        };
        let epoch = self.ledger().epoch;
        let reached = self.resume(lease.attempt())?;
        self.start();
        if reached < STARTED && self.world.chance(30) {
            lease = lease.checkpoint(&STARTED).await?;
            self.reached(STARTED);
        }
        self.pay(idem, lease, epoch, reached, cents).await
    }

    async fn phased(&self, idem: &Idem, cents: u32) -> Outcome {
        let mut tx = match idem.begin(&request(KEYS[self.key], cents)).await? {
            Begin::Replay(receipt) => return self.replay(receipt),
            Begin::Fresh(tx) => tx,
        };
        let epoch = self.ledger().epoch;
        let reached = self.resume(tx.attempt())?;
        if reached < STARTED && !self.write(&mut tx, "order").await {
            return Ok(None);
        }
        let lease = tx.checkpoint(&reached.max(STARTED)).await?;
        self.reached(STARTED);
        if self.ledger().epoch != epoch {
            return Ok(None);
        }
        self.start();
        self.pay(idem, lease, epoch, reached, cents).await
    }

    /// The outside call, and what follows it.
    async fn pay(
        &self,
        idem: &Idem,
        mut lease: Lease<Link>,
        epoch: u32,
        reached: u32,
        cents: u32,
    ) -> Outcome {
        self.work().await;
        if self.world.chance(5) {
            pending::<()>().await;
        }
        if self.ledger().epoch != epoch || self.world.chance(15) {
            return Ok(None);
        }
        if self.world.chance(20) {
            self.note("release");
            self.ledger().attempts -= 1;
            return lease.release().await.map(|()| None);
        }
        if reached < CHARGED {
            self.note("charge");
            self.world.judge(self.ledger().charge(self.world.plan.resume));
        }
        if self.world.plan.tickets {
            self.provide_callbacks(lease.attempt().ticket(), cents);
        }
        self.work().await;
        if self.world.chance(30) {
            lease = lease.checkpoint(&CHARGED).await?;
            self.reached(CHARGED);
        }
        if self.world.plan.tickets && self.world.chance(70) {
            return lease.hand_off(ms(1 + self.world.below(LONGEST_DELAY_MS))).await.map(|()| None);
        }
        if self.world.chance(15) {
            return Ok(None);
        }
        if self.mode() == Mode::Phased {
            return self.record_payment(lease.begin().await?, cents).await;
        }

        let receipt = lease.complete(self.receipt(cents)).await?;
        let store_failed = idem.store().unanswered(Call::Complete) > 0;
        if store_failed && self.world.stored(self.key) != Some(receipt) {
            self.note("owed");
            self.ledger().owed = Some((receipt, self.process));
            return Ok(None);
        }
        Ok(Some(receipt))
    }

    async fn record_payment(&self, mut tx: Transaction<Link>, cents: u32) -> Outcome {
        if !self.write(&mut tx, "payment").await {
            return Ok(None);
        }
        tx.commit(self.receipt(cents)).await.map(Some)
    }

    /// The provider calls back early, late, twice or never, to any process.
    fn provide_callbacks(&self, ticket: Ticket, cents: u32) {
        for _ in 0..self.world.below(3) {
            let (application, ticket) = (self.clone(), ticket.to_string());
            self.world.serve(self.duration(), move |process| async move {
                let application = Self { process: process.index, ..application };
                let outcome = application.callback(&process.idem, &ticket, cents).await;
                application.answer(cents, outcome);
            });
        }
    }

    async fn callback(&self, idem: &Idem, ticket: &str, cents: u32) -> Outcome {
        self.note("callback");
        let ticket = ticket.parse()?;
        if self.mode() == Mode::Leased {
            let (Settled::First(receipt) | Settled::Already(receipt)) =
                idem.complete_ticket(&ticket, self.receipt(cents)).await?;
            return Ok(Some(receipt));
        }
        match idem.begin_ticket(&ticket).await? {
            Begin::Replay(receipt) => self.replay(receipt),
            Begin::Fresh(tx) => {
                self.resume(tx.attempt())?;
                self.record_payment(tx, cents).await
            }
        }
    }

    pub async fn reconcile(
        world: Arc<World>,
        process: usize,
        lease: Lease<Link>,
    ) -> Result<(), Error> {
        let this = Self { key: World::key(lease.attempt().id()), world, process };
        this.note("reconcile");
        let cents = this.world.cents(this.key);
        if !this.world.is_calm() {
            this.work().await;
            if this.world.chance(30) {
                return Ok(());
            }
        }
        if this.ledger().charges == 0 {
            this.note("free");
            this.ledger().void_attempts();
            lease.free().await
        } else if this.mode() == Mode::Phased {
            this.answer(cents, this.record_payment(lease.begin().await?, cents).await);
            Ok(())
        } else {
            lease.complete(this.receipt(cents)).await.map(drop)
        }
    }

    /// Returns whether the work in a transaction wants to commit.
    async fn write(&self, connection: &mut Connection, table: &str) -> bool {
        if self.world.is_calm() {
            connection.write(format!("{table} {}", self.key));
            return true;
        }
        if self.world.chance(10) {
            self.note("deadlock");
            connection.deadlock();
        }
        connection.write(format!("{table} {}", self.key));
        self.work().await;
        self.world.chance(80)
    }

    fn start(&self) {
        self.note("start");
        self.world.judge(self.ledger().start(self.world.plan.resume));
    }

    fn resume(&self, attempt: &Attempt) -> Result<u32, Error> {
        let reached = attempt.last_checkpoint()?.unwrap_or(0);
        if reached > 0 {
            self.note("resume");
        }
        self.world.judge(self.ledger().resume_from(reached));
        Ok(reached)
    }

    fn reached(&self, checkpoint: u32) {
        let mut ledger = self.ledger();
        ledger.checkpoint = ledger.checkpoint.max(checkpoint);
    }

    fn replay(&self, receipt: Receipt) -> Outcome {
        self.note("replay");
        Ok(Some(receipt))
    }

    fn duration(&self) -> Duration {
        ms(self.world.below(if self.world.chance(30) { LONGEST_DELAY_MS } else { 30 }))
    }

    async fn work(&self) {
        if !self.world.is_calm() {
            sleep(self.duration()).await;
        }
    }

    fn receipt(&self, cents: u32) -> Receipt {
        Receipt { cents, serial: self.world.below(u32::MAX.into()) as u32 }
    }

    fn mode(&self) -> Mode {
        self.world.plan.modes[self.key]
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.world.ledgers[self.key].lock()
    }

    fn note(&self, event: &'static str) {
        self.world.note(event, (self.process, self.key));
    }
}
