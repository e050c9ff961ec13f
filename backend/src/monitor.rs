//! Watching one server, and telling its site what it says.
//!
//! Each server has a task that keeps a `hello` waiting on it. The server answers as soon as its
//! state changes, or after a heartbeat, and then the task polls the fence record.

use std::time::{Duration, Instant};

use shardgate_protocol::{Code, Error, Result, doc};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::connection::Connection;
use crate::handshake::Purpose;
use crate::{Description, Login, Server};

pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);
/// The shortest time between two connections to a server that requests are waiting for.
const RETRY: Duration = Duration::from_millis(50);

impl Server {
    pub(crate) async fn monitor(&self) {
        let mut reported = None;
        loop {
            let mut began = Instant::now();
            let error = tokio::select! {
                ended = self.follow(&mut began, &mut reported) => match ended {
                    Ok(()) => continue,
                    Err(error) => error,
                },
                () = self.suspected.notified() => {
                    sleep(RETRY).await;
                    continue;
                }
            };
            if reported.replace(error.code) != Some(error.code) && !self.site.closing.is_cancelled() {
                warn!(shard = self.site.name, server = self.address(), %error, "cannot use a shard's server");
            }
            if error.code == Code::NETWORK_TIMEOUT {
                self.pool.interrupt();
            }
            self.pool.clear();
            self.site.observe(self, Description::failed(error, began));
            sleep(RETRY).await;
            let _ = timeout(HEARTBEAT, self.wanted.notified()).await;
        }
    }

    /// Follows the server over one connection, until that fails or needs a new login.
    async fn follow(&self, began: &mut Instant, reported: &mut Option<Code>) -> Result<()> {
        let (mut connection, mut description) =
            self.within_deadline(self.greet(&Login::own(), Purpose::Monitoring)).await?;
        let (mut round_trip, mut identified) = (None::<Duration>, false);
        loop {
            if description.is_readable() {
                let had_access = identified;
                let sample = match self.within_deadline(self.check(&mut connection, &mut identified)).await {
                    // Shardgate's account may have been replaced by another.
                    Err(error) if error.code == Code::UNAUTHORIZED && had_access => return Ok(()),
                    checked => checked?,
                };
                description.round_trip =
                    *round_trip.insert(round_trip.map_or(sample, |old| (old * 4 + sample) / 5));
            }
            if reported.take().is_some() {
                info!(shard = self.site.name, server = self.address(), "a shard's server is back");
            }
            let hello = doc! {
                "hello" => 1,
                "topologyVersion" => description.hello.get("topologyVersion"),
                "maxAwaitTimeMS" => HEARTBEAT.as_millis() as i64,
                "$db" => "admin",
            };
            self.site.observe(self, description);
            self.pool.expire();
            *began = Instant::now();
            description = Description::read(self.within_deadline(connection.run(hello)).await?);
        }
    }

    /// Returns how long the fence check took.
    async fn check(&self, connection: &mut Connection, identified: &mut bool) -> Result<Duration> {
        if !std::mem::replace(identified, true) {
            self.check_identity(connection).await?;
        }
        let asked = Instant::now();
        self.check_fence(connection).await?;
        Ok(asked.elapsed())
    }

    pub(crate) async fn within_deadline<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.site.member.options.connect_timeout;
        let late = |_| Error::new(Code::NETWORK_TIMEOUT, format!("no answer within {limit:?}"));
        timeout(limit, step).await.map_err(late)?
    }
}
