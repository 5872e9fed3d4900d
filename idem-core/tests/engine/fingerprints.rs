//! What counts in a fingerprint, and what does not.

use crate::rig::*;
use idem_core::{Fingerprint, Fingerprinter, LeftOut, Request};
use proptest::{collection::vec, prelude::*};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Random, seq::SliceRandom};
use sha2::{Digest, Sha256};

fn of(text: &str) -> Fingerprint {
    without(text, &[])
}

fn without(text: &str, names: &[&str]) -> Fingerprint {
    Fingerprinter::new("op").json_text(text.as_bytes(), &LeftOut::new(names)).finish()
}

#[track_caller]
fn assert_distinct(fingerprints: &[Fingerprint]) {
    for (index, fingerprint) in fingerprints.iter().enumerate() {
        assert_eq!(fingerprints.iter().position(|it| it == fingerprint), Some(index));
    }
}

#[test]
fn member_order_white_space_and_the_spelling_of_escapes_do_not_count() {
    let respelled = "\t{ \"b\" : [ 1E+2 ],\r\n\"\\u0061\":\"\\u00E9\\/\\u000a\\uD83D\\ude00\" } ";
    assert_eq!(of(respelled), of(r#"{"a":"é/\n😀","b":[1e2]}"#));
}

#[test]
fn array_order_repeated_members_types_borders_and_the_digits_of_numbers_count() {
    let texts = r#"[1,2] [2,1] [12] [[1],2] [[1,2]] ["1",2] ["a","b"] ["ab"] ["a\",\"b"] [] {} ""
        {"a":1} {"A":1} {"a":1,"a":1} {"a":1,"a":2} {"a":2,"a":1} {"a":2} {"a":null} ["a",1]
        {"a":{"b":1},"c":2} {"a":{"b":1,"c":2}} null "null" 0 -0 10.1 10.10 100 1e2 1e-2
        9007199254740992 9007199254740993 0.1 0.10000000000000001 1e400 1e401
        "\ud800" "\ud801" "\ufffd" "\\ud800" "\u00e9" "e\u0301""#;
    assert_distinct(&texts.split_whitespace().map(of).collect::<Vec<_>>());
}

#[test]
fn the_operation_and_the_order_kind_and_borders_of_parts_count() {
    let parts = |operation, parts: &[&str]| {
        parts.iter().fold(Fingerprinter::new(operation), Fingerprinter::bytes).finish()
    };
    assert_distinct(&[
        parts("op", &[]),
        parts("op", &[""]),
        parts("op", &["a", "b"]),
        parts("op", &["b", "a"]),
        parts("op", &["ab"]),
        parts("op", &["ab", ""]),
        parts("opa", &["b"]),
        parts("op", &["[]"]),
        of("[]"),
    ]);
}

#[test]
fn text_that_is_not_json_counts_byte_for_byte() {
    for text in
        [&b""[..], b"{\"a\":1", b"[1,]", b"1 2", b"01", b"\"\xFF\"", b"\"\\u12\"", b"\"\n\""]
    {
        let as_json = Fingerprinter::new("op").json_text(text, LeftOut::NONE).finish();
        assert_eq!(as_json, Fingerprinter::new("op").bytes(text).finish());
    }
}

#[test]
fn a_value_has_the_fingerprint_of_its_json() {
    #[derive(serde::Serialize)]
    struct Cart {
        total: f64,
        id: u128,
        large: f64,
    }
    let cart = Cart { total: 12.5, id: u128::MAX, large: 1e21 };
    let request = Request::new("s", "k").unwrap().json("op", &cart).unwrap();
    let text = format!(r#"{{"id":{},"large":1e21,"total":12.5}}"#, u128::MAX);
    assert_eq!(request.fingerprint(), of(&text));
}

#[test]
fn a_member_is_left_out_only_where_it_is_named() {
    let text = r#"{"at":1,"items":[{"at":2,"x":{"at":3}},{"at":4}],"other":{"at":5},"~/":6}"#;
    let cases = [
        ("at", r#""at":1,"#, ""),
        ("/other/at", r#""at":5"#, ""),
        ("/items/x/at", r#""at":3"#, ""),
        ("/items/at", r#""at":2,"x":{"at":3}},{"at":4"#, r#""x":{"at":3}},{"#),
        ("/~0~1", r#","~/":6"#, ""),
        ("x", "", ""),
    ];
    for (name, member, rest) in cases {
        assert_eq!(without(text, &[name]), of(&text.replace(member, rest)), "{name}");
    }
}

#[test]
fn nesting_a_hundred_thousand_deep_is_canonical_too() {
    for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
        let nest = |core| [open.repeat(100_000), close.repeat(100_000)].join(core);
        let [one, same, other] = ["1", " 1 ", "2"].map(|core| without(&nest(core), &["/a/b"]));
        assert!(one == same && one != other);
    }
}

#[derive(Clone, Debug)]
enum Json {
    Scalar(String),
    Text(String),
    Array(Vec<Json>),
    Object(Vec<(String, Json)>),
}

fn json() -> impl Strategy<Value = Json> {
    let scalar = r"true|false|null|-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,20})?(e-?[0-9]{1,3})?";
    let text = r#"(?s)([\x00-\x1f"\\/{}:,u]|.){0,6}"#;
    let leaf = prop_oneof![scalar.prop_map(Json::Scalar), text.prop_map(Json::Text)];
    let name = proptest::string::string_regex(r#"[ab"é]{0,2}"#).unwrap().boxed();
    leaf.prop_recursive(4, 24, 5, move |inner| {
        let members = vec((name.clone(), inner.clone()), 0..6);
        prop_oneof![vec(inner, 0..4).prop_map(Json::Array), members.prop_map(Json::Object)]
    })
}

impl Json {
    /// The canonical form, by plain recursion over the tree, without the member at `left_out`.
    fn reference(&self, left_out: &[&str]) -> Vec<u8> {
        let string = |text: &str| [b"\"", text.as_bytes(), b"\xFF"].concat();
        match self {
            Self::Scalar(text) => format!("{text},").into(),
            Self::Text(text) => string(text),
            Self::Array(items) => {
                let items: Vec<_> = items.iter().flat_map(|it| it.reference(left_out)).collect();
                [b"[", &items[..], b"]"].concat()
            }
            Self::Object(members) => {
                let mut members: Vec<_> = members.iter().filter(|it| left_out != [&it.0]).collect();
                members.sort_by_key(|(name, _)| string(name));
                let forms = members.iter().flat_map(|(name, value)| {
                    let below = left_out.strip_prefix(&[name.as_str()]).unwrap_or_default();
                    [string(name), value.reference(below)].concat()
                });
                [b"{", &Sha256::digest(forms.collect::<Vec<_>>())[..]].concat()
            }
        }
    }

    /// One of the many texts of this value.
    fn spell(&self, random: &mut Random) -> String {
        let text = match self {
            Self::Scalar(word) if word.starts_with(char::is_alphabetic) => word.clone(),
            Self::Scalar(number) => {
                let exponents = if number.contains("e-") { ["e", "E"] } else { ["e+", "E"] };
                number.replace('e', exponents[random.random_range(0..2)])
            }
            Self::Text(text) => {
                let spell = |character: char| match random.random_bool(0.3) {
                    true => (character.encode_utf16(&mut [0; 2]).iter())
                        .map(|unit| format!("\\u{unit:04X}"))
                        .collect(),
                    false => {
                        let quoted = serde_json::to_string(&character).unwrap();
                        quoted[1..quoted.len() - 1].to_owned()
                    }
                };
                format!("\"{}\"", text.chars().map(spell).collect::<String>())
            }
            Self::Array(items) => {
                let items: Vec<_> = items.iter().map(|it| it.spell(random)).collect();
                format!("[{}]", items.join(","))
            }
            Self::Object(members) => {
                // Any order of names, but the values of a repeated name keep theirs.
                let (mut order, mut rest) = (members.clone(), members.clone());
                order.shuffle(random);
                let spell = |(name, _): (String, Json)| {
                    let (_, value) = rest.remove(rest.iter().position(|it| it.0 == name).unwrap());
                    format!("{}:{}", Self::Text(name).spell(random), value.spell(random))
                };
                format!("{{{}}}", order.into_iter().map(spell).collect::<Vec<_>>().join(","))
            }
        };
        let mut space = || ["", "", " ", "\r\n\t"][random.random_range(0..4)];
        format!("{}{text}{}", space(), space())
    }
}

#[test]
fn every_spelling_of_a_value_has_the_fingerprint_of_the_reference() {
    check((json(), any::<u64>(), vec("[ab]", 0..3)), |(value, seed, path)| {
        let form = value.reference(&path.iter().map(String::as_str).collect::<Vec<_>>());
        let length = (form.len() as u64).to_be_bytes();
        let input = [&b"idem.fingerprint.1b\0\0\0\0\0\0\0\x02opj"[..], &length, &form].concat();

        let (text, pointer) = (value.spell(&mut Random::seed_from_u64(seed)), path.join("/"));
        let found =
            if path.is_empty() { of(&text) } else { without(&text, &[&format!("/{pointer}")]) };
        assert_eq!(found, Fingerprint(Sha256::digest(input).into()), "{text}");
    });
}

#[test]
fn damaged_json_never_has_the_fingerprint_of_the_whole() {
    check((json(), any::<prop::sample::Index>()), |(value, cut)| {
        let text = format!("[{}]", value.spell(&mut Random::seed_from_u64(0)));
        let damaged = &text.as_bytes()[..cut.index(text.len())];
        assert_ne!(Fingerprinter::new("op").json_text(damaged, LeftOut::NONE).finish(), of(&text));
    });
}
