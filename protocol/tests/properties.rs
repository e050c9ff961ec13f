//! Seeded properties of the codecs, the value order and key sets.

use bson::{Bson, Decimal128};
use bytes::{Buf, Bytes, BytesMut};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardgate_protocol::wire::{self, Envelope};
use shardgate_protocol::{
    Command, Compressor, Document, Interval, KeySet, MAX_DEPTH, Value, doc, hash, order,
};

fn holding(value: Bson) -> Document {
    Document::from_bson(&bson::doc! { "v": value }).unwrap()
}

fn held(document: &Document) -> Value<'_> {
    document.get("v").unwrap()
}

fn encoded(value: impl Into<Bson>) -> Vec<u8> {
    order::encoded(held(&holding(value.into())))
}

fn decimal(text: impl ToString) -> Decimal128 {
    text.to_string().parse().unwrap()
}

fn values() -> impl Strategy<Value = Bson> {
    let leaf = prop_oneof![
        Just(Bson::Null),
        Just(Bson::MinKey),
        Just(Bson::MaxKey),
        any::<bool>().prop_map(Bson::from),
        (-3..3).prop_map(Bson::Int32),
        any::<i64>().prop_map(Bson::from),
        (-1e3..1e3f64).prop_map(Bson::from),
        "[ab\\x00é]{0,3}".prop_map(Bson::from),
        any::<i64>().prop_map(|millis| bson::DateTime::from_millis(millis).into()),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let fields =
            vec(("[ab]{1,2}", inner.clone()), 0..3).prop_map(|all| Bson::Document(all.into_iter().collect()));
        prop_oneof![vec(inner, 0..3).prop_map(Bson::Array), fields]
    })
}

fn key_sets() -> impl Strategy<Value = KeySet> {
    let interval = (0..20u8, 0..20u8).prop_map(|(low, high)| Interval { low: vec![low], high: vec![high] });
    vec(interval, 0..5).prop_map(KeySet::from_iter)
}

fn contains(set: &KeySet, key: u8) -> bool {
    set.intervals().iter().any(|interval| (interval.low[0]..interval.high[0]).contains(&key))
}

fn envelopes() -> impl Strategy<Value = Envelope> {
    let compressors = [None, Some(Compressor::Snappy), Some(Compressor::Zlib), Some(Compressor::Zstd)];
    (any::<(i32, i32, bool, bool, bool)>(), proptest::sample::select(compressors.to_vec())).prop_map(
        |((id, response_to, more_to_come, exhaust_allowed, checksum), compressor)| Envelope {
            id,
            response_to,
            more_to_come,
            exhaust_allowed,
            checksum,
            compressor,
            legacy: false,
        },
    )
}

fn frame(envelope: Envelope, command: &Command) -> BytesMut {
    let mut out = BytesMut::new();
    wire::encode(envelope, command, &mut out);
    out
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn integers_order_as_numbers_in_every_type(a: i64, b: i64) {
        prop_assert_eq!(encoded(a).cmp(&encoded(b)), a.cmp(&b));
        prop_assert_eq!(encoded(decimal(a)), encoded(a));
        let rounded = b as f64;
        prop_assert_eq!(encoded(a).cmp(&encoded(rounded)), i128::from(a).cmp(&(rounded as i128)));
    }

    #[test]
    fn doubles_order_as_numbers(a in proptest::num::f64::ANY, b in proptest::num::f64::ANY) {
        // NaN equals itself and is below every other number.
        let expected = a.partial_cmp(&b).unwrap_or(b.is_nan().cmp(&a.is_nan()));
        prop_assert_eq!(encoded(a).cmp(&encoded(b)), expected);
    }

    #[test]
    fn a_decimal_equals_the_double_that_holds_it_exactly(eighths in -100_000..100_000i32) {
        let number = f64::from(eighths) / 8.0;
        prop_assert_eq!(encoded(decimal(format!("{number:.5}"))), encoded(number));
    }

    #[test]
    fn no_encoding_is_a_prefix_of_another(a in values(), b in values()) {
        let (a, b) = (encoded(a), encoded(b));
        prop_assert!(a == b || !(a.starts_with(&b) || b.starts_with(&a)));
    }

    #[test]
    fn key_sets_intersect_as_sets_do(a in key_sets(), b in key_sets()) {
        let both = a.intersection(&b);
        for key in 0..20 {
            prop_assert_eq!(contains(&both, key), contains(&a, key) && contains(&b, key));
        }
    }

    #[test]
    fn a_message_survives_the_wire(envelope in envelopes(), body in values(), rest in vec(values(), 0..4)) {
        let command = Command::from(holding(body)).with_sequence("documents", rest.into_iter().map(holding).collect());
        let frame = frame(envelope, &command);
        prop_assert_eq!(wire::frame_length(&frame), Ok(Some(frame.len())));
        prop_assert_eq!(command.validate(), Ok(()));
        prop_assert_eq!(wire::parse(frame.freeze()), Ok((envelope, command)));
    }

    #[test]
    fn a_shared_body_is_sent_as_a_copied_one(envelope in envelopes(), body in values()) {
        let body = holding(body);
        let mut shared = wire::encode_shared(envelope, body.clone());
        prop_assert_eq!(shared.copy_to_bytes(shared.remaining()), frame(envelope, &body.into()));
    }

    #[test]
    fn a_checksum_catches_any_changed_byte(body in values(), at: prop::sample::Index, flip in 1..=255u8) {
        let mut frame = frame(Envelope { checksum: true, ..Envelope::default() }, &holding(body).into());
        let at = at.index(frame.len());
        frame[at] ^= flip;
        prop_assert!(wire::parse(frame.freeze()).is_err());
    }

    #[test]
    fn damaged_bson_that_passes_validation_reads_to_its_end(body in values(), at: prop::sample::Index, byte: u8) {
        let mut bytes = holding(body).as_bytes().to_vec();
        let at = at.index(bytes.len());
        bytes[at] = byte;
        if let Ok(document) = Document::from_bytes(Bytes::from(bytes)) && document.doc().validate().is_ok() {
            prop_assert_eq!(document.without(&[]).finish(), document);
        }
    }
}

#[test]
fn hashes_equal_those_of_mongod() {
    let vectors: Vec<bson::Document> = serde_json::from_str(include_str!("hash-vectors.json")).unwrap();
    assert!(vectors.len() > 50);
    for vector in vectors {
        let [value, expected] = ["value", "hash"].map(|field| vector.get(field).unwrap());
        assert_eq!(Some(hash::hash(held(&holding(value.clone())))), expected.as_i64(), "{value}");
    }
}

#[test]
fn nesting_is_limited() {
    let nested = |depth| (0..depth).fold(doc! {}, |inner, _| doc! { "a" => inner });
    assert_eq!(nested(MAX_DEPTH).doc().validate(), Ok(()));
    assert!(nested(MAX_DEPTH + 1).doc().validate().is_err());
}
