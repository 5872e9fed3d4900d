//! A gallery of stores that each have one realistic flaw, and the rule that rejects each.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "tests")]

mod database;
mod store;
mod transactions;

use idem_testkit::{__private as kit, Faults, FaultyStore};
use store::Store;
use transactions::Application;

/// How many orders of arrival each flaw is tried with.
const SEEDS: u64 = 20;

fn handles([first, second]: [Store; 2]) -> (Store, Store) {
    (first, second)
}

/// Time is paused, so a store that hangs is found out without the wait.
fn expect_rejection<R: Future<Output = ()>>(flaw: Flaw, rule: impl Fn([Store; 2]) -> R) {
    let verdict = |flaw, seed| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async { kit::judge(rule(Store::pair(flaw, seed))).await })
    };
    for seed in 0..SEEDS {
        assert_eq!(verdict(None, seed), Ok(()), "with seed {seed}, the sound store fails too");
        assert!(verdict(Some(flaw), seed).is_err(), "with seed {seed}, {flaw:?} slips through");
    }
}

macro_rules! gallery {
    ($($flaw:ident => $suite:ident::$rule:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Flaw {
            $($flaw,)*
        }

        #[expect(non_snake_case, reason = "a test has the name of its flaw")]
        mod rejects_a_store_that {
            use super::*;
            $(
                #[test]
                fn $flaw() {
                    expect_rejection(Flaw::$flaw, |stores| {
                        kit::$suite::Case::new(gallery!(@$suite stores)).check(kit::$suite::$rule)
                    });
                }
            )*
        }
    };
    (@store $stores:ident) => { handles($stores) };
    (@database $stores:ident) => { Application($stores) };
}

gallery! {
    ChecksAndThenInserts => store::one_of_many_concurrent_claims_wins,
    ReplacesAnExpiredRowUnchecked => store::one_of_many_claims_on_an_expired_key_wins,
    ChecksAndThenUpdates => store::one_of_many_concurrent_takeovers_wins,
    WinsIfTheRecordVanished => store::a_claim_that_races_a_release_never_wins_unstored,
    SetsTheExpiryInASecondCall => store::a_dropped_call_happens_whole_or_not_at_all,
    UpdatesByDeleteAndInsert => store::concurrent_histories_are_linearizable,
    CachesReadsInEachProcess => store::the_owner_holds_completes_or_deletes_its_claim,
    NeverClearsTheReleasedMark => store::random_histories_match_the_model,
    WritesUnfenced => store::a_stranger_changes_nothing,
    TakesOverALiveLease => store::a_takeover_needs_a_lease_that_is_still_lapsed,
    FreesALapsedClaim => store::a_lapsed_claim_still_holds_its_key,
    RefusesALateOwner => store::a_late_owner_still_changes_a_claim_that_nobody_took,
    ReplacesAResponse => store::a_response_never_changes,
    CountsOnlyChangedRows => store::a_hold_that_changes_no_value_still_applies,
    DropsTheCheckpointOnRenewal => store::a_checkpoint_stays_until_it_is_replaced,
    ChangesTheGenerationOnTakeover => store::a_generation_outlives_a_takeover,
    TrustsTheHint => store::a_hint_never_brings_its_claim_back,
    FoldsTheKeysCase => store::keys_are_compared_as_bytes,
    IgnoresTrailingSpaces => store::scopes_are_compared_as_bytes,
    CutsTheKeyShort => store::the_longest_scopes_and_keys_stay_whole,
    JoinsScopeAndKeyWithAColon => store::the_border_between_scope_and_key_counts,
    StoresBodiesAsText => store::bodies_come_back_byte_for_byte,
    StoresEmptyAsNull => store::an_empty_body_is_not_a_missing_one,
    CutsBodiesAt64Kibibytes => store::a_body_of_four_mebibytes_stays_whole,
    ExpiresOnlyOnPurge => store::an_expired_record_is_not_reported,
    KeepsAnExpiredCheckpoint => store::an_expired_key_is_claimed_afresh,
    ExtendsTheExpiryOnEachRetry => store::a_later_claim_finds_the_record_and_leaves_it_alone,
    RenewsTheLeaseButNotTheExpiry => store::a_hold_restarts_the_lease_and_the_expiry_from_now,
    KeepsTheClaimsExpiryForTheResponse =>
        store::a_response_expires_one_retention_after_it_is_stored,
    TrustsTheCallersClock => store::the_callers_clock_decides_nothing,
    CountsWholeSeconds => store::times_count_down_by_the_millisecond,
    CountsIn32Bits => store::long_times_do_not_overflow,
    PurgesLapsedClaims => store::a_purge_takes_only_expired_records,
    PurgesByKeyUnchecked => store::a_purge_spares_a_key_that_is_claimed_again_meanwhile,
    PurgesWithoutALimit => store::a_purge_keeps_to_its_limit,
    PagesByOffset => store::a_walk_meets_every_claim_while_others_are_resolved,
    PagesByDeadlineAlone => store::a_walk_meets_every_claim_while_others_are_resolved,

    CommitsTheClaimOutsideTheTransaction =>
        database::a_rollback_undoes_the_writes_and_frees_the_key,
    StoresTheResponseAfterTheCommit => database::a_cancelled_commit_commits_everything_or_nothing,
    CommitsWhenNoRowMatched => database::a_refused_commit_commits_nothing,
    LeavesADroppedTransactionOpen => database::a_dropped_transaction_leaves_neither_write_nor_key,
    LeavesALosersTransactionOpen => database::a_claim_that_loses_leaves_nothing_open,
    GuardsBeginOnlyAfterItsReply => database::a_cancelled_begin_leaves_nothing_behind,
    UndoesTheClaimToo => database::undo_removes_the_writes_and_keeps_the_claim,
    BeginsBehindTheDriversBack => database::a_nested_transaction_does_not_commit_the_claim,
    ShortensTheWorksLockWait => database::the_applications_statements_run_under_its_own_settings,
    ReadsTheClockAtBegin => database::times_start_at_the_commit_however_long_the_transaction_took,
    CommitsAPhasesFenceApart => database::a_phase_that_does_not_commit_leaves_the_claim_as_it_was,
    OpensAPhaseWithoutItsLock => database::an_open_phase_cannot_be_taken_over,
    QueuesDuplicatesOnTheLock => database::a_key_in_an_open_transaction_is_busy,
    LocksTheWholeScope => database::a_slow_transaction_and_its_duplicates_hold_up_no_other_key,

    MakesAJoinedClaimOnThePool => database::the_applications_rollback_frees_the_key,
    JoinsAConnectionInAutocommit => database::a_connection_outside_a_transaction_is_refused,
    CommitsTheCallersTransaction => database::nothing_shows_until_the_application_commits,
    RollsBackTheCallerOnAReplay => database::the_transaction_stays_usable_after_a_replay,
    ReadsTheOldSnapshot => database::a_read_sees_the_response_that_made_an_update_fail,
    GivesUpOnALockAtOnce => database::a_blocked_claim_is_busy_after_its_wait,
    NeverRestoresTheLockWait => database::a_joined_call_leaves_the_lock_wait_as_it_was,
    RestoresTheLockWaitUnlessCancelled =>
        database::a_cancelled_joined_call_leaves_nothing_after_the_rollback,
}

// Without a flaw, the store passes every rule, on real threads and in real time.
idem_testkit::store_suite!(sound, async { handles(Store::pair(None, 0)) });
idem_testkit::transactional_suite!(sound_owned, async { Application(Store::pair(None, 0)) });
idem_testkit::join_suite!(sound_joined, async { Application(Store::pair(None, 0)) });

// No rule is so weak that a store which does nothing can pass it.
idem_testkit::store_suite!(
    #[should_panic(expected = "\nin production: ")]
    dead,
    async {
        let [first, second] = Store::pair(None, 0);
        let dead = |store| FaultyStore::new(store, 0, Faults::NONE.errors(1.0));
        (dead(first), dead(second))
    }
);

#[test]
#[should_panic(expected = "broken rule: a lapsed claim still holds its key\n\
                           seen: assertion `left == right` failed")]
fn a_failure_names_the_rule_and_what_it_saw() {
    let stores = || async { handles(Store::pair(Some(Flaw::FreesALapsedClaim), 0)) };
    let rule = |it| kit::store::a_lapsed_claim_still_holds_its_key(kit::store::Case::new(it));
    kit::run("a_lapsed_claim_still_holds_its_key", "a second charge", stores, rule);
}
