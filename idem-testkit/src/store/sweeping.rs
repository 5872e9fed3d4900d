//! `purge` and `claims`. Both see the records of other cases, so no rule counts on a total.

use super::{case::Case, time::expired};
use crate::{
    calls::{by_owner, checkpoint, complete, fleeting, hold, lapsed, live, renewal, takeover},
    model::Shape,
    waiting::{BLINK, LONG, Polling, outlast},
};
use futures_util::future::{join, join_all};
use idem_core::{Change, Claim, Hold};
use std::{
    collections::{HashMap, HashSet},
    time::{Duration, SystemTime},
};

async fn purge_all(case: &Case) {
    let mut polling = Polling::until("`purge` runs out of expired records and returns 0");
    while case.b.purge(1000).await > 0 {
        polling.pause().await;
    }
}

/// A claim that was freed with its checkpoint, after a takeover.
async fn released(case: &Case) -> Claim {
    let claim = case.claimed(live).await;
    let Hold { owner, attempt, .. } = takeover(&claim);
    let saved = checkpoint(&claim, "step 1");
    let terms = Hold { owner, attempt, lease: Duration::ZERO, released: true, ..saved };
    case.a.apply(&hold(&claim, terms)).await;
    claim
}

pub async fn a_purge_takes_only_expired_records(case: Case) {
    let long_ago = SystemTime::now() - 100 * LONG;
    let reused = expired(&case, 2).await;
    let kept = [
        case.claimed(live).await,
        case.claimed(lapsed).await,
        released(&case).await,
        case.done("receipt").await,
        case.a.win(Claim { retention: BLINK, ..live(&case.id()) }).await,
        case.a.win(Claim { created_at: long_ago, ..live(&case.id()) }).await,
        case.a.win(live(&reused.id)).await,
    ];
    let shapes = || join_all(kept.iter().map(|claim| case.a.shape(&claim.id)));
    let before = shapes().await;
    expired(&case, 0).await;
    purge_all(&case).await;
    assert_eq!(shapes().await, before, "a purge took a record that had not expired");
}

pub async fn a_purge_keeps_to_its_limit(case: Case) {
    for limit in [1, 2, 0].repeat(4) {
        join_all((0..4).map(|_| case.claimed(fleeting))).await;
        outlast(BLINK).await;
        let purged = case.b.purge(limit).await;
        assert!(purged <= limit, "a purge of up to {limit} records removed {purged}");
    }
}

pub async fn a_purge_spares_a_key_that_is_claimed_again_meanwhile(case: Case) {
    for _ in 0..12 {
        let old = join_all((0..4).map(|_| case.claimed(fleeting))).await;
        outlast(BLINK).await;
        let claiming = join_all(old.iter().map(|old| case.a.win(live(&old.id))));
        for new in join(case.b.purge(1000), claiming).await.1 {
            assert_eq!(case.a.shape(&new.id).await, Some(Shape::of(&new)), "a purge took it");
            case.a.apply(&by_owner(&new, Change::Delete)).await;
        }
    }
}

pub async fn claims_lists_every_record_without_a_response(case: Case) {
    let renewed = case.claimed(lapsed).await;
    case.a.apply(&hold(&renewed, renewal(&renewed))).await;
    let reused = case.a.win(live(&expired(&case, 2).await.id)).await;
    let open = [
        case.claimed(live).await,
        case.claimed(lapsed).await,
        released(&case).await,
        renewed,
        reused,
    ];
    case.done("receipt").await;
    case.done("").await;
    case.a.apply(&by_owner(&case.claimed(live).await, Change::Delete)).await;

    let mut expected = HashMap::new();
    for claim in open {
        expected.insert(claim.id.clone(), case.a.record(&claim.id).await.into());
    }
    let listed = case.b.walk(&case.scope).await;
    assert!(listed.iter().all(|(_, record)| record.expires_in.is_some()), "no `expires_in`");
    let listed: HashMap<_, Shape> = listed.into_iter().map(|(id, it)| (id, it.into())).collect();
    assert_eq!(listed, expected);
}

pub async fn claims_lists_no_expired_record(case: Case) {
    for round in 0..12 {
        expired(&case, round % 2).await;
        assert_eq!(case.b.walk(&case.scope).await, [], "`claims` listed an expired record");
    }
}

pub async fn a_walk_meets_every_claim_while_others_are_resolved(case: Case) {
    const CLAIMS: usize = 96;
    const LIMIT: u32 = 7;
    // Claims that are made together can share a deadline, which a cursor has to tell apart.
    let mut claims = HashMap::new();
    for _ in 0..CLAIMS / 4 {
        let batch = join_all((0..4).map(|_| case.claimed(lapsed))).await;
        claims.extend(batch.into_iter().map(|claim| (claim.id.clone(), claim)));
    }

    let (mut after, mut cursors) = (None, HashSet::new());
    for turn in 0.. {
        let (page, next) = case.handle(turn).page(&case.scope, after.as_deref(), LIMIT).await;
        assert!(page.len() < CLAIMS, "a page of about {LIMIT} claims held {}", page.len());
        // As a reconciler does. It shifts the rest of the walk in a store that pages by offset.
        for claim in page.iter().filter_map(|(id, _)| claims.remove(id)) {
            case.a.apply(&complete(&claim, "resolved")).await;
        }
        let Some(next) = next else { break };
        assert!(cursors.insert(next.clone()), "the walk goes round in circles at {next:?}");
        after = Some(next);
    }
    assert!(claims.is_empty(), "the walk missed {:?}", claims.keys());
}
