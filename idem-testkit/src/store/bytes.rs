//! Scopes, keys, checkpoints and responses are bytes.

use super::case::Case;
use crate::{
    calls::{checkpoint, complete, hinted, hold, live, renewal},
    model::{Body, Shape},
};
use idem_core::{Bytes, Id};
use std::collections::HashMap;

/// Checks that each id has a record of its own, and is listed under its own spelling.
async fn expect_separate(case: &Case, ids: impl IntoIterator<Item = Id>) {
    let mut claims = Vec::new();
    for id in ids {
        claims.push(case.a.win(live(&id)).await);
    }
    let listed: HashMap<_, _> = case.b.walk(&case.scope).await.into_iter().collect();
    for claim in claims.iter().filter(|claim| !claim.id.scope().is_empty()) {
        let owner = listed.get(&claim.id).map(|record| record.owner);
        assert_eq!(owner, Some(claim.owner), "`claims` does not list {:?} as it is", claim.id);
    }
    for claim in &claims {
        case.b.apply(&complete(claim, format!("{:?}", claim.id))).await;
    }
    for claim in &claims {
        let own = Body::Done(format!("{:?}", claim.id).into());
        assert_eq!(case.a.body(&claim.id).await, Some(own));
    }
}

fn scoped(case: &Case, suffix: &str, key: &str) -> Id {
    Id::new(&format!("{}{suffix}", case.scope), key).unwrap()
}

pub async fn keys_are_compared_as_bytes(case: Case) {
    let punctuation: String = ('!'..='~').collect();
    let keys = ["abcDEF", "ABCdef", "1", "01", "1.0", "%", "_", "*", "a", "%61", "\\a", "'", "{a}"];
    let keys = keys.into_iter().chain([&*punctuation]);
    expect_separate(&case, keys.map(|key| scoped(&case, "", key))).await;
}

pub async fn scopes_are_compared_as_bytes(case: Case) {
    let scopes = ["", "a", "A", "a ", "a\0", "a\0b", "a\n", "\u{e1}", "a\u{301}", "🦀", "🐙", "?"];
    let mut ids = Vec::from(scopes.map(|scope| scoped(&case, scope, &case.scope)));
    ids.push(Id::shared(&case.scope).unwrap());
    expect_separate(&case, ids).await;
}

pub async fn the_border_between_scope_and_key_counts(case: Case) {
    let pairs = ["", ":", "/", "|", "-", "_", ".", "#", ",", "}", "}:", "::"].map(|joint| {
        [scoped(&case, &format!("x{joint}y"), "z"), scoped(&case, "x", &format!("y{joint}z"))]
    });
    expect_separate(&case, pairs.into_iter().flatten()).await;
}

pub async fn the_longest_scopes_and_keys_stay_whole(case: Case) {
    let longest = |start: &str, last| format!("{start:x<0$}{last}", Id::MAX_BYTES - 1);
    let ids = [('a', 'a'), ('a', 'b'), ('b', 'a')]
        .map(|(scope, key)| Id::new(&longest(&case.scope, scope), &longest("", key)).unwrap());
    expect_separate(&case, ids).await;
}

/// Stores the bytes as a checkpoint and then as a response, and reads each back both ways.
async fn expect_round_trip(case: &Case, bytes: Bytes) {
    let claim = case.claimed(live).await;
    let (save, done) =
        (hold(&claim, checkpoint(&claim, bytes.clone())), complete(&claim, bytes.clone()));
    let mut expected = Shape::of(&claim);
    for update in [save, hold(&claim, renewal(&claim)), done] {
        case.a.apply(&update).await;
        expected = expected.after(&update.change).unwrap();
        for record in [case.b.record(&claim.id).await, case.b.lose(&claim.id).await] {
            // A record's `Debug` gives lengths, which keeps megabytes out of the message.
            assert!(Shape::from(record.clone()) == expected, "{update:?} came back as {record:?}");
        }
    }

    let claim = case.claimed(live).await;
    case.a.apply(&hinted(&claim, complete(&claim, bytes.clone()))).await;
    let same = case.b.body(&claim.id).await == Some(Body::Done(bytes));
    assert!(same, "a response that was stored with a hint came back changed");
}

pub async fn bodies_come_back_byte_for_byte(case: Case) {
    let bodies: [&[u8]; 6] = [
        br#"{"z": 10.10, "a":123456789012345678901234567890, "a":"\u00e9"}"#,
        b"\x1f\x8b\x08\x00\xff\xfe\xc3\x28",
        b"\0before and after\0\0",
        b" \r\npadded\r\n ",
        b"\\x00'\"",
        b"null",
    ];
    for body in bodies.map(Bytes::from_static).into_iter().chain([(0..=255).collect()]) {
        expect_round_trip(&case, body).await;
    }
}

pub async fn an_empty_body_is_not_a_missing_one(case: Case) {
    expect_round_trip(&case, Bytes::new()).await;

    let claim = case.claimed(live).await;
    for bytes in ["step 1", ""] {
        case.expect_applied(&hold(&claim, checkpoint(&claim, bytes))).await;
    }
}

pub async fn a_body_of_four_mebibytes_stays_whole(case: Case) {
    // The engine puts one byte before the largest response. A block of prime length shows a
    // chunk that is out of place.
    let block: Vec<u8> = (0..4099).map(|_| rand::random()).collect();
    let body = Bytes::from(block.repeat(1024)).slice(..(4 << 20) + 1);
    expect_round_trip(&case, body).await;
}
