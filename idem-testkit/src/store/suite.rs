//! The list of rules, each with what breaking it costs.

/// Emits a module with one test for each rule of
/// [`IdempotencyStore`](idem_core::IdempotencyStore).
///
/// It takes attributes for every test, the module's name, and a future that gives two handles on
/// one store: a pair, or [`Handles`](crate::Handles). Each test evaluates that expression anew,
/// on its own runtime.
///
/// ```
/// # use idem_core::MemoryStore as MyStore;
/// # async fn connect() -> MyStore { MyStore::new() }
/// idem_testkit::store_suite!(
///     #[ignore = "needs MY_STORE_URL"]
///     my_store,
///     async { (connect().await, connect().await) }
/// );
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! store_suite {
    ($(#[$attribute:meta])* $module:ident, $handles:expr $(,)?) => {
        $crate::__tests! {
            [$(#[$attribute])*] $module, store, $crate::__private::store::Case::new($handles.await);

            an_unused_key_holds_nothing:
                "a new request is refused, or gets another request's response",
            a_first_claim_is_stored_for_every_handle:
                "a retry that reaches another process runs the work again",
            a_later_claim_finds_the_record_and_leaves_it_alone:
                "a retry steals the claim, keeps it alive or gets the wrong answer",
            a_lapsed_claim_still_holds_its_key:
                "a crash after a charge is followed by a second charge",
            a_repeated_claim_finds_its_own_record:
                "a claim that is sent twice locks its owner out, or wipes its progress",

            the_owner_holds_completes_or_deletes_its_claim:
                "finished work is never replayed",
            a_late_owner_still_changes_a_claim_that_nobody_took:
                "slow work that succeeded is reported as unknown for good",
            a_stranger_changes_nothing:
                "a superseded attempt overwrites or frees the claim of the one that is running",
            an_update_never_creates_a_record:
                "a late renewal blocks a key that was released",
            an_update_touches_only_its_own_key:
                "one request completes or frees another",
            a_response_never_changes:
                "retries get different responses, or the work runs again",
            a_repeated_completion_keeps_the_response:
                "a lost reply damages the stored response",
            a_lapsed_claim_is_taken_over_or_resolved:
                "an abandoned request can never be finished",
            a_takeover_needs_a_lease_that_is_still_lapsed:
                "a retry runs beside an owner that is alive, or after one that finished",
            a_takeover_shuts_the_old_owner_out:
                "two attempts both believe that they own the key",
            a_generation_outlives_a_takeover:
                "a provider's callback cannot complete a payment that was resumed",
            a_deleted_key_starts_a_new_generation:
                "an old callback or checkpoint lands on a new request",
            a_hold_that_changes_no_value_still_applies:
                "a renewal is taken for a lost lease",
            a_hold_sets_the_attempt_and_the_released_mark:
                "an abandoned claim passes for a freed one, and its work runs again",
            a_checkpoint_stays_until_it_is_replaced:
                "a resumed attempt repeats steps that are done",
            the_creation_time_never_changes:
                "operators cannot tell how old a stuck request is",

            a_fresh_hint_changes_no_answer:
                "the common path stores the wrong record, or takes over a live claim",
            a_hint_from_before_a_hold_changes_no_answer:
                "work that was renewed cannot complete, or a superseded attempt can",
            a_hint_never_brings_its_claim_back:
                "a late write replaces a response or a newer request",

            a_claim_expires_one_retention_after_its_lease:
                "a crashed request is forgotten early, and its retry charges again",
            times_count_down_by_the_millisecond:
                "a lease ends before its owner renews it",
            a_hold_restarts_the_lease_and_the_expiry_from_now:
                "long work loses its claim, or an abandoned claim stays in progress",
            a_response_expires_one_retention_after_it_is_stored:
                "a retry within the retention runs the work again",
            a_refused_update_moves_no_deadline:
                "a superseded attempt keeps a dead claim in progress",
            long_times_do_not_overflow:
                "a long retention wraps round, and keys are forgotten early",
            the_callers_clock_decides_nothing:
                "one machine with a wrong clock takes over or forgets live claims",
            a_lease_lapses_by_itself:
                "after a crash, retries are told \"in progress\" until the record expires",
            an_expired_record_is_not_reported:
                "the retention depends on when the sweeper last ran",
            an_expired_key_is_claimed_afresh:
                "a new request gets an old response, or skips steps that it never ran",
            an_expired_claim_takes_no_update:
                "a late write revives a key that other callers have seen as free",

            keys_are_compared_as_bytes:
                "one request gets another's response, and its own work never runs",
            scopes_are_compared_as_bytes:
                "one tenant reads another's response",
            the_border_between_scope_and_key_counts:
                "a tenant can craft a key that reads another's response",
            the_longest_scopes_and_keys_stay_whole:
                "requests whose keys start alike share one response",
            bodies_come_back_byte_for_byte:
                "a replay differs from the first response, or cannot be decoded",
            an_empty_body_is_not_a_missing_one:
                "finished work passes for unfinished",
            a_body_of_four_mebibytes_stays_whole:
                "a large response is cut short, or never stored",

            a_purge_takes_only_expired_records:
                "the sweeper frees keys that are in use, and their retries charge again",
            a_purge_keeps_to_its_limit:
                "one sweep locks the store against live requests",
            a_purge_spares_a_key_that_is_claimed_again_meanwhile:
                "the sweeper deletes a running request's claim, and its retry runs beside it",
            claims_lists_every_record_without_a_response:
                "the reconciler and operators miss abandoned payments",
            claims_lists_no_expired_record:
                "operators are shown requests that no longer exist",
            a_walk_meets_every_claim_while_others_are_resolved:
                "some abandoned payments are never reconciled",

            one_of_many_concurrent_claims_wins:
                "a double click charges twice",
            one_of_many_claims_on_an_expired_key_wins:
                "duplicates under a reused key charge twice",
            one_of_many_concurrent_takeovers_wins:
                "two retries resume the same work together",
            one_of_many_concurrent_completions_wins:
                "two callers are told different results for one payment",
            a_takeover_and_a_late_owner_never_both_win:
                "a retry runs again after the first attempt succeeded",
            a_claim_that_races_a_release_never_wins_unstored:
                "work runs with no claim, so its retry runs too",
            a_dropped_call_happens_whole_or_not_at_all:
                "a timeout leaves half a record, or gives its reply to another request",

            random_histories_match_the_model:
                "some sequence of retries gets an answer that the protocol forbids",
            concurrent_histories_are_linearizable:
                "processes disagree about who owns a key",

            many_callers_on_two_handles_run_the_work_once:
                "a storm of retries charges more than once",
            a_dead_owner_leaves_an_unknown_outcome_and_no_second_run:
                "a crash leads to a second charge, or to \"in progress\" for days",
            work_that_takes_five_leases_keeps_its_claim:
                "slow work is reported as abandoned while it runs",
            a_released_key_runs_again:
                "a request that failed harmlessly can never be retried",
            a_claim_whose_reply_was_lost_is_given_back:
                "one dropped packet makes a request that never ran unrepeatable",
            a_response_is_stored_once_an_outage_ends:
                "a short outage loses the result of a charge",
            slow_work_holds_up_no_other_key:
                "one slow request stalls every customer",
            each_tenant_runs_its_own_work:
                "one tenant reads another's response",
            another_request_under_a_used_key_is_a_mismatch:
                "a payment of another amount is reported as done",
            a_retry_resumes_from_the_last_checkpoint:
                "a resumed attempt repeats steps that are done",
            a_ticket_completes_its_own_use_of_the_key_once:
                "a late or repeated callback changes a result",
            a_key_is_new_again_after_its_retention:
                "keys are never forgotten",
        }
    };
}
