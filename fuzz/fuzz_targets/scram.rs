//! Neither side of a login panics, and only the holder of the keys gets in.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use shardgate_protocol::scram::{Greeting, Keys, Mechanism, Salt};

static SALT: LazyLock<Salt> = LazyLock::new(|| Salt { bytes: vec![1, 2, 3], iterations: 1 });
static KEYS: LazyLock<[Keys; 2]> = LazyLock::new(|| {
    Mechanism::ALL.map(|mechanism| Keys::derive(mechanism, "ann", "pencil", &SALT).unwrap())
});

fuzz_target!(|data: &[u8]| {
    let mut messages = data.splitn(2, |&byte| byte == b'\n');
    let (first, last) = (messages.next().unwrap_or_default(), messages.next().unwrap_or_default());
    for keys in &*KEYS {
        if let Ok(challenge) = Greeting::new("ann", "a".into()).challenged(first) {
            challenge.prove(keys);
        }

        let greeting =
            Greeting::parse(first).inspect(|greeting| assert_eq!(greeting.message().as_bytes(), first));
        let challenge = greeting.unwrap_or_else(|_| Greeting::new("ann", "a".into())).challenge(&SALT, "b");
        let (secret, (proof, signature)) = (keys.secret(SALT.clone()), challenge.prove(keys));
        // The fuzzer watches comparisons, and may well learn the true proof from them.
        if let Ok((recovered, _)) = challenge.verify(&secret, last) {
            assert_eq!(&recovered, keys);
        }
        if data.len() < 4096 {
            assert_eq!(challenge.verify(&secret, proof.as_bytes()), Ok((keys.clone(), signature)));
        }
    }
});
