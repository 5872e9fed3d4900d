//! Seeded schedules of several processes on one database, with crashes, cancellations and faults.
//!
//! `IDEM_SCHEDULES` sets how many run. `IDEM_SEED` replays one, and prints its history.

mod application;
mod ledger;
mod schedule;

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

const QUICK_SLICE: u64 = 500;

fn variable(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

#[test]
fn no_schedule_repeats_work_or_changes_a_response_or_leaves_a_key_in_progress() {
    let seed = variable("IDEM_SEED");
    let (first, count) = match seed {
        Some(seed) => (seed, 1),
        None => (0, variable("IDEM_SCHEDULES").unwrap_or(QUICK_SLICE)),
    };
    let next = AtomicU64::new(0);
    let worker = || {
        let mut events = BTreeMap::<_, u64>::new();
        while let index = next.fetch_add(1, Relaxed)
            && index < count
        {
            let report = schedule::run(first + index, seed.is_some());
            report.history.iter().for_each(|line| println!("{line}"));
            if let Some(violation) = report.violation {
                next.store(count, Relaxed);
                panic!("{violation}; replay with IDEM_SEED={}", first + index);
            }
            report.events.into_iter().for_each(|event| *events.entry(event).or_default() += 1);
        }
        events
    };
    let mut events = BTreeMap::<_, u64>::new();
    thread::scope(|scope| {
        let threads = thread::available_parallelism().unwrap().get();
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        for (event, times) in workers.into_iter().flat_map(|it| it.join().unwrap()) {
            *events.entry(event).or_default() += times;
        }
    });
    println!("{count} schedules: {events:#?}");

    // Schedules in which nothing happens would pass too.
    let expected = ["crash", "cancel", "charge", "replay", "resume", "free", "callback", "unknown"];
    let missing: Vec<_> = expected.iter().filter(|it| !events.contains_key(*it)).collect();
    assert!(count < QUICK_SLICE || missing.is_empty(), "no schedule had {missing:?}");
}

#[test]
fn a_seed_replays_its_schedule_exactly() {
    for seed in 0..variable("IDEM_SCHEDULES").unwrap_or(QUICK_SLICE) / 20 {
        let (once, again) = (schedule::run(seed, true), schedule::run(seed, true));
        assert_eq!(once.history, again.history, "seed {seed}");
    }
}
