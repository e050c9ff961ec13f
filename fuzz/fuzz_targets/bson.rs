//! Reading never panics, a valid document is copied exactly, and the two forms of its order agree.

#![no_main]

use libfuzzer_sys::fuzz_target;
use shardgate_protocol::{Builder, Doc, Error, KeyPattern, Value, doc, hash, order};

fuzz_target!(|elements: &[u8]| {
    let bytes = [&(elements.len() as i32 + 5).to_le_bytes(), elements, &[0]].concat();
    let document = Doc::framed(&bytes).expect("the length and the terminator are right");

    // A shard's reply is read without being validated.
    document.values().for_each(read);
    let _ = (document.get_path("a.b"), document.with("a", 1), Error::check_write(document));
    if document.validate().is_err() {
        return;
    }

    assert_eq!(Builder::new().extend(document).finish().as_bytes(), bytes);
    let _ = (document.to_string(), hash::hash(document.as_value()));
    let values: Vec<_> = document.values().take(8).map(|value| (value, order::encoded(value))).collect();
    for (a, a_encoded) in &values {
        for (b, b_encoded) in &values {
            assert_eq!(order::compare(*a, *b), a_encoded.cmp(b_encoded), "{a} and {b}");
            assert_eq!(order::equal(*a, *b), a_encoded == b_encoded, "{a} and {b}");
        }
    }
    let fixed = KeyPattern::parse(doc! { "a.b" => 1, "c" => "hashed" }.doc());
    for pattern in [fixed, KeyPattern::parse(document)].into_iter().flatten() {
        let _ = (pattern.key_of(document), pattern.bound(document));
    }
});

fn read(value: Value<'_>) {
    let _ =
        (value.as_str(), value.text(), value.as_i64(), value.as_f64(), value.as_binary(), value.is_true());
    let _ = (
        value.as_date(),
        value.as_timestamp(),
        value.as_bool(),
        value.children().map(|it| it.iter().count()),
    );
}
