//! Cluster-wide settings. Users write them as the documents of `config.settings`.

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Doc, Document, Error, Result, Value, doc};

use super::{Catalog, Collection};

const DEFAULT_CHUNK_MEGABYTES: u32 = 64;
pub const MEGABYTE: u64 = 1 << 20;

/// The documents, and what they were found to say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// By `_id`.
    pub documents: OrdMap<String, Document>,
    pub balancer_stopped: bool,
    pub window: Option<Window>,
    /// The most that one move may copy in a second.
    pub move_bytes_per_second: Option<u64>,
    pub balance_by_load_off: bool,
    pub least_busy_rate: Option<u32>,
    pub chunk_megabytes: Option<u32>,
    pub auto_merge_off: bool,
}

/// When the balancer may move data, in minutes after midnight UTC. It may span midnight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub start: u16,
    pub stop: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SettingsChange {
    BalancerStopped(bool),
    /// Refused with `WriteConflict` unless the document is still `old`. `None` is no document.
    Replace {
        id: String,
        old: Option<Document>,
        new: Option<Document>,
    },
    /// Changes nothing, but is refused while the balancer is stopped. It goes with each of the
    /// balancer's changes, so that none lands after `balancerStop`.
    ExpectBalancer,
}

impl Window {
    pub fn contains(self, minute: u16) -> bool {
        if self.start < self.stop {
            (self.start..=self.stop).contains(&minute)
        } else {
            minute >= self.start || minute <= self.stop
        }
    }
}

impl Settings {
    /// A shard that serves no more requests a second than this is not busy, whatever the others do.
    pub fn least_busy_rate(&self) -> f64 {
        self.least_busy_rate.unwrap_or(200).into()
    }

    /// The size past which the collection's chunks are split.
    pub fn chunk_bytes(&self, collection: &Collection) -> u64 {
        let megabytes = collection.balancing.chunk_megabytes.or(self.chunk_megabytes);
        u64::from(megabytes.unwrap_or(DEFAULT_CHUNK_MEGABYTES)) * MEGABYTE
    }

    fn put(&mut self, id: &str, document: Option<&Document>) -> Result<()> {
        let fields = document.map_or(Doc::EMPTY, Document::doc);
        match id {
            "balancer" => self.read_balancer(fields)?,
            "chunksize" => {
                let size = document.map(|_| fields.get("value").and_then(chunk_megabytes));
                let size = size.map(|size| size.ok_or_else(|| invalid("value must be from 1 to 1024")));
                self.chunk_megabytes = size.transpose()?;
            }
            "automerge" => self.auto_merge_off = boolean(fields, "enabled")? == Some(false),
            _ => return Err(invalid("the settings are balancer, chunksize and automerge")),
        }
        match document {
            Some(document) => self.documents.insert(id.into(), document.clone()),
            None => self.documents.remove(id),
        };
        Ok(())
    }

    fn read_balancer(&mut self, fields: Doc<'_>) -> Result<()> {
        let off = match fields.get("mode").map(Value::as_str) {
            None | Some(Some("full")) => false,
            Some(Some("off")) => true,
            Some(_) => return Err(invalid("mode must be \"full\" or \"off\"")),
        };
        self.balancer_stopped = boolean(fields, "stopped")? == Some(true) || off;
        self.balance_by_load_off = boolean(fields, "byLoad")? == Some(false);
        let count = |value: Value<'_>| {
            let count = value.as_i64().and_then(|count| u32::try_from(count).ok());
            count.ok_or_else(|| invalid("minRequestsPerSecond must be a whole number, 0 or more"))
        };
        self.least_busy_rate = fields.get("minRequestsPerSecond").map(count).transpose()?;
        let bad_window = || invalid("activeWindow needs a start and a different stop, each as \"HH:MM\"");
        self.window = fields.get("activeWindow").map(|it| window(it).ok_or_else(bad_window)).transpose()?;
        let rate = |value: Value<'_>| {
            let megabytes = value.as_f64().filter(|&megabytes| megabytes >= 0.01);
            let bytes = megabytes.map(|megabytes| (megabytes * MEGABYTE as f64) as u64);
            bytes.ok_or_else(|| invalid("maxMBPerSecond must be a number, 0.01 or more"))
        };
        self.move_bytes_per_second = fields.get("maxMBPerSecond").map(rate).transpose()?;
        Ok(())
    }
}

/// Reads a chunk size, if it is an allowed one.
pub fn chunk_megabytes(value: Value<'_>) -> Option<u32> {
    value.as_i64().filter(|size| (1..=1024).contains(size)).map(|size| size as u32)
}

fn window(value: Value<'_>) -> Option<Window> {
    let minute = |name| {
        let (hours, minutes) = value.as_doc()?.get_str(name)?.split_once(':')?;
        let (hours, minutes) = (hours.parse::<u16>().ok()?, minutes.parse::<u16>().ok()?);
        (hours < 24 && minutes < 60).then(|| hours * 60 + minutes)
    };
    Some(Window { start: minute("start")?, stop: minute("stop")? }).filter(|it| it.start != it.stop)
}

fn boolean(fields: Doc<'_>, name: &str) -> Result<Option<bool>> {
    let read =
        |value: Value<'_>| value.as_bool().ok_or_else(|| invalid(&format!("{name} must be a boolean")));
    fields.get(name).map(read).transpose()
}

fn invalid(why: &str) -> Error {
    Error::new(Code::DOCUMENT_VALIDATION_FAILURE, format!("Document failed validation: {why}"))
}

impl SettingsChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        let settings = &mut catalog.settings;
        match self {
            SettingsChange::BalancerStopped(stopped) => {
                let old = settings.documents.get("balancer").cloned();
                let old = old.unwrap_or_else(|| doc! { "_id" => "balancer" });
                let new = old.with("mode", if *stopped { "off" } else { "full" }).with("stopped", *stopped);
                settings.put("balancer", Some(&new))
            }
            SettingsChange::Replace { id, old, new } => {
                if settings.documents.get(id) != old.as_ref() {
                    return Err(Error::new(Code::WRITE_CONFLICT, "the setting has just been changed"));
                }
                settings.put(id, new.as_ref())
            }
            SettingsChange::ExpectBalancer if settings.balancer_stopped => {
                Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, "the balancer is stopped"))
            }
            SettingsChange::ExpectBalancer => Ok(()),
        }
    }
}
