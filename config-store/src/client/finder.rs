//! Finds the leader, by asking every known node at once so that a paused one costs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use shardgate_protocol::{Code, Error, Id, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::Security;
use crate::errors::{invalid_options, unavailable};
use crate::rpc::{Event, Link};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// An election is not worth a warning.
const WARN_AFTER: Duration = Duration::from_secs(3);
const WARN_EVERY: Duration = Duration::from_secs(30);

pub(super) struct Finder {
    given: Vec<String>,
    /// Whether to try the addresses that nodes give for each other too.
    discovers: bool,
    security: Security,
    /// The group's addresses, as the last leader gave them.
    learned: Mutex<Vec<String>>,
    /// The first leader's. A store of any other cluster is never used.
    cluster: OnceLock<Id>,
    /// Why each address failed in the search under way.
    troubles: Mutex<BTreeMap<String, String>>,
}

impl Finder {
    pub fn new(given: Vec<String>, discovers: bool, security: Security) -> Finder {
        Finder {
            given,
            discovers,
            security,
            learned: Mutex::default(),
            cluster: OnceLock::new(),
            troubles: Mutex::default(),
        }
    }

    pub fn learn(&self, addresses: Vec<String>) {
        if self.discovers {
            *self.learned.lock() = addresses;
        }
    }

    /// Waits for a leader. Fails only if every node refuses this process.
    pub async fn find(&self) -> Result<(Link, mpsc::Receiver<Event>)> {
        if self.given.is_empty() {
            return Err(invalid_options("no address was given for the config store"));
        }
        let mut known: BTreeSet<String> = self.given.iter().chain(&*self.learned.lock()).cloned().collect();
        let mut attempts: FuturesUnordered<_> =
            known.iter().map(|address| self.attempt(address.clone(), Duration::ZERO)).collect();
        let mut refusing = BTreeSet::new();
        let (mut warn_at, mut warned) = (Instant::now() + WARN_AFTER, false);
        loop {
            let (address, pause, opened) = attempts.next().await.expect("each attempt is replaced");
            refusing.remove(&address);
            let trouble = match opened.and_then(|opened| self.check_cluster(opened)) {
                Ok((link, events)) if link.status().leads => {
                    if warned {
                        info!(leader = %address, "reached the config store");
                    }
                    self.learn(link.status().nodes.clone());
                    self.troubles.lock().clear();
                    return Ok((link, events));
                }
                Ok((link, _)) => {
                    let nodes = &link.status().nodes;
                    for new in nodes.iter().filter(|node| self.discovers && known.insert((*node).clone())) {
                        attempts.push(self.attempt(new.clone(), Duration::ZERO));
                    }
                    if nodes.is_empty() { "not yet part of a group" } else { "not the leader" }.to_owned()
                }
                Err(error) => {
                    if error.kind() == io::ErrorKind::PermissionDenied {
                        refusing.insert(address.clone());
                    }
                    error.to_string()
                }
            };
            self.troubles.lock().insert(address.clone(), trouble);
            if refusing.len() == known.len() {
                let message = format!("can't use the config store: {}", self.troubles());
                return Err(Error::new(Code::AUTHENTICATION_FAILED, message));
            }
            if Instant::now() >= warn_at {
                warn!(nodes = %self.troubles(), "waiting for the config store");
                (warn_at, warned) = (Instant::now() + WARN_EVERY, true);
            }
            attempts.push(self.attempt(address, (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE)));
        }
    }

    pub fn unavailable(&self) -> Error {
        let troubles = self.troubles();
        unavailable(if troubles.is_empty() { "it did not answer in time" } else { &troubles })
    }

    async fn attempt(&self, address: String, pause: Duration) -> (String, Duration, io::Result<Opened>) {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        let opened = Link::open(&address, &self.security).await;
        (address, pause, opened)
    }

    fn check_cluster(&self, opened: Opened) -> io::Result<Opened> {
        let status = opened.0.status();
        let Some(theirs) = status.cluster else { return Ok(opened) };
        let ours = if status.leads { Some(self.cluster.get_or_init(|| theirs)) } else { self.cluster.get() };
        match ours {
            Some(ours) if *ours != theirs => {
                Err(io::Error::other(format!("it belongs to another cluster, {theirs}, not to {ours}")))
            }
            _ => Ok(opened),
        }
    }

    fn troubles(&self) -> String {
        let troubles = self.troubles.lock();
        troubles.iter().map(|(address, why)| format!("{address}: {why}")).collect::<Vec<_>>().join("; ")
    }
}

type Opened = (Link, mpsc::Receiver<Event>);
