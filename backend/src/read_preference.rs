//! Which members of a replica set may serve a read, as the server selection specification has it.

use std::time::{Duration, Instant};

use shardgate_protocol::{Code, Doc, Document, Error, Result, Value, doc};

use crate::monitor::HEARTBEAT;
use crate::{Description, Role};

const MIN_STALENESS_SECONDS: i64 = 90;
/// Servers this much slower than the nearest still share the load.
const LATENCY_WINDOW: Duration = Duration::from_millis(15);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadPreference {
    mode: Mode,
    /// The first set that any server matches decides.
    tags: Vec<Document>,
    max_staleness: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Primary,
    PrimaryPreferred,
    Secondary,
    SecondaryPreferred,
    Nearest,
}

/// In the order of [`Mode`].
const MODES: [(Mode, &str); 5] = [
    (Mode::Primary, "primary"),
    (Mode::PrimaryPreferred, "primaryPreferred"),
    (Mode::Secondary, "secondary"),
    (Mode::SecondaryPreferred, "secondaryPreferred"),
    (Mode::Nearest, "nearest"),
];

impl ReadPreference {
    pub const PRIMARY: ReadPreference = Self::plain(Mode::Primary);
    pub const PRIMARY_PREFERRED: ReadPreference = Self::plain(Mode::PrimaryPreferred);

    const fn plain(mode: Mode) -> ReadPreference {
        ReadPreference { mode, tags: Vec::new(), max_staleness: None }
    }

    /// Reads a command's `$readPreference`.
    pub fn parse(given: Doc<'_>) -> Result<ReadPreference> {
        let mode = MODES.iter().find(|(_, name)| given.get_str("mode") == Some(name));
        let (mode, _) = *mode.ok_or_else(|| {
            let names = MODES.map(|(_, name)| name).join(", ");
            Error::new(Code::FAILED_TO_PARSE, format!("$readPreference needs a mode, one of: {names}"))
        })?;
        let tags = match given.get("tags") {
            None => Vec::new(),
            Some(sets) => (sets.as_array())
                .and_then(|sets| sets.values().map(|set| set.as_doc().map(Doc::to_document)).collect())
                .ok_or_else(|| Error::new(Code::TYPE_MISMATCH, "tags must be an array of objects"))?,
        };
        let max_staleness = match given.get("maxStalenessSeconds").map(Value::as_i64) {
            None | Some(Some(0 | -1)) => None,
            Some(Some(seconds @ MIN_STALENESS_SECONDS..)) => Some(Duration::from_secs(seconds as u64)),
            Some(_) => {
                let message =
                    format!("maxStalenessSeconds must be a whole number, {MIN_STALENESS_SECONDS} or more");
                return Err(Error::bad_value(message));
            }
        };
        if mode == Mode::Primary && (max_staleness.is_some() || tags.iter().any(|set| !set.is_empty())) {
            return Err(Error::bad_value("read preference primary takes no tags or maxStalenessSeconds"));
        }
        Ok(ReadPreference { mode, tags, max_staleness })
    }

    pub fn is_primary(&self) -> bool {
        self.mode == Mode::Primary
    }

    pub fn to_document(&self) -> Document {
        doc! {
            "mode" => MODES[self.mode as usize].1,
            "tags" => (!self.tags.is_empty()).then_some(&self.tags),
            "maxStalenessSeconds" => self.max_staleness.map(|limit| limit.as_secs()),
        }
    }

    /// The positions of the servers that suit equally well. A standalone suits every preference.
    pub(crate) fn suitable(&self, servers: &[&Description]) -> Vec<usize> {
        let primary = servers.iter().position(|server| server.is_writable());
        if primary.is_some_and(|at| servers[at].role != Role::Primary) {
            return Vec::from_iter(primary);
        }
        let eligible = |with_primary: bool| {
            let fresh = (0..servers.len()).filter(|&at| match servers[at].role {
                Role::Secondary => self.is_fresh(servers[at], servers),
                _ => with_primary && Some(at) == primary,
            });
            nearest(self.tagged(fresh.collect(), servers), servers)
        };
        match self.mode {
            Mode::Primary => Vec::from_iter(primary),
            Mode::PrimaryPreferred => primary.map_or_else(|| eligible(false), |at| vec![at]),
            Mode::Secondary => eligible(false),
            Mode::SecondaryPreferred => {
                Some(eligible(false)).filter(|found| !found.is_empty()).unwrap_or(Vec::from_iter(primary))
            }
            Mode::Nearest => eligible(true),
        }
    }

    fn tagged(&self, candidates: Vec<usize>, servers: &[&Description]) -> Vec<usize> {
        if self.tags.is_empty() {
            return candidates;
        }
        let matching = |set: &Document| -> Vec<usize> {
            let has_all = |tags: Doc<'_>| set.iter().all(|tag| tags.get(tag.key()) == Some(tag.value));
            let tags = |at: usize| servers[at].hello.get_doc("tags").unwrap_or_default();
            candidates.iter().copied().filter(|&at| has_all(tags(at))).collect()
        };
        self.tags.iter().map(matching).find(|found| !found.is_empty()).unwrap_or_default()
    }

    fn is_fresh(&self, secondary: &Description, servers: &[&Description]) -> bool {
        let Some(limit) = self.max_staleness else { return true };
        let written = |server: &Description| {
            server.hello.get_path("lastWrite.lastWriteDate").and_then(Value::as_date).unwrap_or(0)
        };
        let behind = match servers.iter().find(|server| server.is_writable()) {
            Some(primary) => {
                let now = Instant::now();
                let age = |server: &Description| server.checked.map_or(0, |at| (now - at).as_millis() as i64);
                written(primary) - written(secondary) + age(primary) - age(secondary)
            }
            None => servers.iter().map(|server| written(server)).max().unwrap_or(0) - written(secondary),
        };
        Duration::from_millis(behind.max(0) as u64) + HEARTBEAT <= limit
    }
}

fn nearest(mut candidates: Vec<usize>, servers: &[&Description]) -> Vec<usize> {
    let best = candidates.iter().map(|&at| servers[at].round_trip).min().unwrap_or_default();
    candidates.retain(|&at| servers[at].round_trip <= best + LATENCY_WINDOW);
    candidates
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn member(primary: bool, place: &str, written: u64, round_trip: u64) -> Description {
        let written = SystemTime::UNIX_EPOCH + Duration::from_secs(written);
        let hello = doc! {
            "setName" => "rs",
            "isWritablePrimary" => primary,
            "secondary" => !primary,
            "tags" => doc! { "place" => place },
            "lastWrite" => doc! { "lastWriteDate" => written },
        };
        Description { round_trip: Duration::from_millis(round_trip), ..Description::read(hello) }
    }

    fn suitable(preference: Document, servers: &[Description]) -> Vec<usize> {
        ReadPreference::parse(preference.doc()).unwrap().suitable(&Vec::from_iter(servers))
    }

    #[test]
    fn modes_tags_staleness_and_distance_narrow_the_choice() {
        let set = [
            member(true, "a", 1000, 1),
            member(false, "a", 1000, 5),
            member(false, "b", 800, 5),
            member(false, "c", 1000, 90),
        ];
        let at = |mode, places: &[&str]| {
            doc! { "mode" => mode, "tags" => Vec::from_iter(places.iter().map(|p| doc! { "place" => *p })) }
        };
        assert_eq!(suitable(at("primary", &[]), &set), [0]);
        assert_eq!(suitable(at("primaryPreferred", &["b"]), &set), [0]);
        assert_eq!(suitable(at("primaryPreferred", &["b"]), &set[1..]), [1]);
        assert_eq!(suitable(at("secondary", &[]), &set), [1, 2]);
        assert_eq!(suitable(at("secondary", &["x", "c", "a"]), &set), [3]);
        assert_eq!(suitable(at("secondary", &["x"]), &set), [0; 0]);
        assert_eq!(suitable(at("secondaryPreferred", &["x"]), &set), [0]);
        assert_eq!(suitable(at("nearest", &[]), &set), [0, 1, 2]);
        let fresh = doc! { "mode" => "secondary", "maxStalenessSeconds" => 120 };
        assert_eq!(suitable(fresh.clone(), &set), [1]);
        assert_eq!(suitable(fresh, &set[1..]), [0]);
    }

    #[test]
    fn a_standalone_serves_any_preference() {
        let standalone = Description::read(doc! { "isWritablePrimary" => true });
        assert_eq!(suitable(doc! { "mode" => "secondary" }, &[standalone]), [0]);
    }

    #[test]
    fn contradictions_are_refused() {
        for given in [
            doc! {},
            doc! { "mode" => "any" },
            doc! { "mode" => "nearest", "tags" => [1] },
            doc! { "mode" => "nearest", "maxStalenessSeconds" => 5 },
            doc! { "mode" => "primary", "tags" => [doc! { "place" => "a" }] },
        ] {
            assert!(ReadPreference::parse(given.doc()).is_err(), "{given}");
        }
    }
}
