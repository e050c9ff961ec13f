//! SCRAM (RFC 5802) as MongoDB uses it, from both sides.
//!
//! A client's proof reveals its ClientKey to whoever holds the stored key. That lets the proxy log
//! in to a shard as the user without ever seeing a password.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{Code, Doc, Document, Error, Result, doc};

/// Longer than any honest message; it bounds what a half-finished login holds.
const MAX_MESSAGE_BYTES: usize = 8192;
/// Fewer weaken the password; more let a server keep a thread busy for minutes.
const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mechanism {
    Sha1,
    Sha256,
}

impl Mechanism {
    pub const ALL: [Mechanism; 2] = [Mechanism::Sha1, Mechanism::Sha256];

    pub fn from_name(name: &str) -> Option<Mechanism> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Mechanism::Sha1 => "SCRAM-SHA-1",
            Mechanism::Sha256 => "SCRAM-SHA-256",
        }
    }

    fn hash(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            Mechanism::Sha1 => Sha1::digest(bytes).to_vec(),
            Mechanism::Sha256 => Sha256::digest(bytes).to_vec(),
        }
    }

    fn sign(self, key: &[u8], text: &str) -> Vec<u8> {
        fn with<M: Mac + KeyInit>(key: &[u8], text: &str) -> Vec<u8> {
            let mac = M::new_from_slice(key).expect("HMAC takes a key of any length");
            mac.chain_update(text).finalize().into_bytes().to_vec()
        }
        match self {
            Mechanism::Sha1 => with::<Hmac<Sha1>>(key, text),
            Mechanism::Sha256 => with::<Hmac<Sha256>>(key, text),
        }
    }
}

/// What a password is stretched with.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Salt {
    pub bytes: Vec<u8>,
    pub iterations: u32,
}

/// Enough to log in as one user wherever the same [`Secret`] is stored.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Keys {
    mechanism: Mechanism,
    client: Vec<u8>,
    server: Vec<u8>,
}

impl Keys {
    /// Takes milliseconds of CPU, by design.
    pub fn derive(mechanism: Mechanism, user: &str, password: &str, salt: &Salt) -> Result<Keys> {
        let salted = match mechanism {
            Mechanism::Sha1 => {
                let digest = Md5::digest(format!("{user}:mongo:{password}"));
                let hex: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
                pbkdf2::pbkdf2_hmac_array::<Sha1, 20>(hex.as_bytes(), &salt.bytes, salt.iterations).to_vec()
            }
            Mechanism::Sha256 => {
                let prepared = stringprep::saslprep(password)
                    .map_err(|_| Error::bad_value("the password has a character that SASLprep forbids"))?;
                pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(prepared.as_bytes(), &salt.bytes, salt.iterations)
                    .to_vec()
            }
        };
        let (client, server) = (mechanism.sign(&salted, "Client Key"), mechanism.sign(&salted, "Server Key"));
        Ok(Keys { mechanism, client, server })
    }

    pub fn mechanism(&self) -> Mechanism {
        self.mechanism
    }

    /// What a server stores for these keys, given the salt that they were derived with.
    pub fn secret(&self, salt: Salt) -> Secret {
        let stored = self.mechanism.hash(&self.client);
        Secret { mechanism: self.mechanism, salt, stored, server: self.server.clone() }
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").field("mechanism", &self.mechanism).finish_non_exhaustive()
    }
}

/// What a server stores in place of a password.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret {
    mechanism: Mechanism,
    salt: Salt,
    stored: Vec<u8>,
    server: Vec<u8>,
}

impl Secret {
    /// Reads one mechanism's entry in a user's `credentials`.
    pub fn read(credentials: Doc<'_>, mechanism: Mechanism) -> Option<Secret> {
        let entry = credentials.get_doc(mechanism.name())?;
        let bytes = |name| BASE64.decode(entry.get_str(name)?).ok();
        let iterations = entry.get_i64("iterationCount")?.try_into().ok()?;
        let salt = Salt { bytes: bytes("salt")?, iterations };
        Some(Secret { mechanism, salt, stored: bytes("storedKey")?, server: bytes("serverKey")? })
    }

    /// The entry that [`Secret::read`] reads.
    pub fn to_document(&self) -> Document {
        doc! {
            "iterationCount" => self.salt.iterations as usize,
            "salt" => BASE64.encode(&self.salt.bytes),
            "storedKey" => BASE64.encode(&self.stored),
            "serverKey" => BASE64.encode(&self.server),
        }
    }

    pub fn salt(&self) -> &Salt {
        &self.salt
    }

    pub fn accepts(&self, keys: &Keys) -> bool {
        self.mechanism.hash(&keys.client).ct_eq(&self.stored).into()
    }
}

pub fn random_nonce() -> String {
    BASE64.encode(rand::random::<[u8; 24]>())
}

/// A client's first message.
pub struct Greeting {
    pub user: String,
    header: String,
    bare: String,
    nonce: String,
}

impl Greeting {
    pub fn new(user: &str, nonce: String) -> Greeting {
        let bare = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
        Greeting { user: user.into(), header: "n,,".into(), bare, nonce }
    }

    pub fn parse(message: &[u8]) -> Result<Greeting> {
        let message = text(message)?;
        let mut parts = message.splitn(3, ',');
        let (Some("n" | "y"), Some(acting_as), Some(bare)) = (parts.next(), parts.next(), parts.next())
        else {
            return Err(malformed("it has no header, or asks for channel binding"));
        };
        let [user, nonce] = attributes(bare, ["n=", "r="])?;
        if !acting_as.is_empty() && acting_as.strip_prefix("a=") != Some(user) {
            return Err(malformed("it asks to act as another user"));
        }
        Ok(Greeting {
            user: user.replace("=2C", ",").replace("=3D", "="),
            header: message[..message.len() - bare.len()].into(),
            bare: bare.into(),
            nonce: nonce.into(),
        })
    }

    pub fn message(&self) -> String {
        format!("{}{}", self.header, self.bare)
    }

    /// The server's side: answers with the user's salt and a `nonce` of its own.
    pub fn challenge(self, salt: &Salt, nonce: &str) -> Challenge {
        let nonce = format!("{}{nonce}", self.nonce);
        let message = format!("r={nonce},s={},i={}", BASE64.encode(&salt.bytes), salt.iterations);
        Challenge { greeting: self, salt: salt.clone(), nonce, message }
    }

    /// The client's side: reads the server's answer.
    pub fn challenged(self, message: &[u8]) -> Result<Challenge> {
        let message = text(message)?;
        let [nonce, salt, iterations] = attributes(message, ["r=", "s=", "i="])?;
        if !nonce.starts_with(&self.nonce) {
            return Err(malformed("its nonce is not ours"));
        }
        let iterations = iterations.parse().ok().filter(|count| ITERATIONS.contains(count));
        let iterations = iterations.ok_or_else(|| malformed("its iteration count is out of range"))?;
        let salt = Salt { bytes: decode(salt)?, iterations };
        Ok(Challenge { greeting: self, salt, nonce: nonce.into(), message: message.into() })
    }
}

/// A conversation after the server's first message.
pub struct Challenge {
    greeting: Greeting,
    salt: Salt,
    nonce: String,
    message: String,
}

impl Challenge {
    pub fn salt(&self) -> &Salt {
        &self.salt
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// The client's side: its proof, and the message that a true server will answer it with.
    pub fn prove(&self, keys: &Keys) -> (String, String) {
        let unproved = format!("c={},r={}", BASE64.encode(&self.greeting.header), self.nonce);
        let transcript = self.transcript(&unproved);
        let signature = keys.mechanism.sign(&keys.mechanism.hash(&keys.client), &transcript);
        let proof = BASE64.encode(xor(&keys.client, &signature));
        (format!("{unproved},p={proof}"), server_proof(keys, &transcript))
    }

    /// The server's side: checks the client's proof, and gives its keys and the last message.
    pub fn verify(&self, secret: &Secret, message: &[u8]) -> Result<(Keys, String)> {
        let (unproved, proof) = text(message)?.rsplit_once(",p=").ok_or_else(|| malformed("no proof"))?;
        let [header, nonce] = attributes(unproved, ["c=", "r="])?;
        if decode(header)? != self.greeting.header.as_bytes() || nonce != self.nonce {
            return Err(malformed("it belongs to another conversation"));
        }
        let (proof, transcript) = (decode(proof)?, self.transcript(unproved));
        let signature = secret.mechanism.sign(&secret.stored, &transcript);
        let client = xor(&proof, &signature);
        let keys = Keys { mechanism: secret.mechanism, client, server: secret.server.clone() };
        if proof.len() != signature.len() || !secret.accepts(&keys) {
            return Err(Error::new(Code::AUTHENTICATION_FAILED, "the password is wrong"));
        }
        let last = server_proof(&keys, &transcript);
        Ok((keys, last))
    }

    fn transcript(&self, unproved: &str) -> String {
        format!("{},{},{unproved}", self.greeting.bare, self.message)
    }
}

fn server_proof(keys: &Keys, transcript: &str) -> String {
    format!("v={}", BASE64.encode(keys.mechanism.sign(&keys.server, transcript)))
}

fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(a, b)| a ^ b).collect()
}

/// The values of the leading attributes, which must be `names` in order. Extensions may follow.
fn attributes<'a, const N: usize>(message: &'a str, names: [&str; N]) -> Result<[&'a str; N]> {
    let (mut parts, mut values) = (message.split(','), [""; N]);
    for (name, value) in names.into_iter().zip(&mut values) {
        let found = parts.next().and_then(|part| part.strip_prefix(name)).filter(|text| !text.is_empty());
        *value = found.ok_or_else(|| malformed(format!("it lacks `{name}`")))?;
    }
    Ok(values)
}

fn text(message: &[u8]) -> Result<&str> {
    if message.len() > MAX_MESSAGE_BYTES {
        return Err(malformed(format!("it is longer than {MAX_MESSAGE_BYTES} bytes")));
    }
    str::from_utf8(message)
        .ok()
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| malformed("it is not text"))
}

fn decode(value: &str) -> Result<Vec<u8>> {
    BASE64.decode(value).map_err(|_| malformed("a value is not base64"))
}

fn malformed(why: impl fmt::Display) -> Error {
    Error::new(Code::AUTHENTICATION_FAILED, format!("malformed SCRAM message: {why}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn keys(mechanism: Mechanism, client: u8) -> Keys {
        let length = mechanism.hash(&[]).len();
        Keys { mechanism, client: vec![client; length], server: vec![7; length] }
    }

    fn salt() -> Salt {
        Salt { bytes: vec![1, 2, 3], iterations: 4096 }
    }

    #[test]
    fn matches_the_example_in_rfc_7677() {
        let nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let challenge = Greeting::new("user", "rOprNGfwEbeRWgbNEkqO".into())
            .challenged(format!("r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096").as_bytes())
            .unwrap();
        let keys = Keys::derive(Mechanism::Sha256, "user", "pencil", challenge.salt()).unwrap();
        let (proof, last) = challenge.prove(&keys);
        assert_eq!(proof, format!("c=biws,r={nonce},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert_eq!(last, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    }

    #[test]
    fn a_proof_counts_only_in_its_own_conversation() {
        let keys = keys(Mechanism::Sha256, 1);
        let challenge = |nonce| Greeting::new("ann", "abc".into()).challenge(&salt(), nonce);
        let (proof, _) = challenge("first").prove(&keys);
        assert!(challenge("second").verify(&keys.secret(salt()), proof.as_bytes()).is_err());
    }

    proptest! {
        #[test]
        fn the_server_recovers_the_right_keys_and_no_others(user in "[a-zé,=23CD]{1,12}", sha1: bool) {
            let mechanism = if sha1 { Mechanism::Sha1 } else { Mechanism::Sha256 };
            let stored = doc! { mechanism.name() => keys(mechanism, 1).secret(salt()).to_document() };
            let secret = Secret::read(stored.doc(), mechanism).unwrap();
            let client = Greeting::new(&user, random_nonce());
            let server = Greeting::parse(client.message().as_bytes()).unwrap();
            prop_assert_eq!(&server.user, &user);
            let server = server.challenge(secret.salt(), &random_nonce());
            let client = client.challenged(server.message().as_bytes()).unwrap();

            let (proof, last) = client.prove(&keys(mechanism, 1));
            prop_assert_eq!(server.verify(&secret, proof.as_bytes()), Ok((keys(mechanism, 1), last)));
            prop_assert!(server.verify(&secret, client.prove(&keys(mechanism, 2)).0.as_bytes()).is_err());
        }

        #[test]
        fn noise_never_logs_in(message in "(n,,|c=biws,)?([nrpsi]=[a-zA-Z0-9=é]{0,6},?){0,4}") {
            let challenge = match Greeting::parse(message.as_bytes()) {
                Ok(greeting) => greeting.challenge(&salt(), "x"),
                Err(_) => Greeting::new("ann", "a".into()).challenge(&salt(), "b"),
            };
            let secret = keys(Mechanism::Sha1, 1).secret(salt());
            prop_assert!(challenge.verify(&secret, message.as_bytes()).is_err());
        }
    }
}
