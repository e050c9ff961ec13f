//! The task that keeps a member's catalog current.
//!
//! The catalog moves only along one history: by the next change, or to a later whole catalog from
//! a store that descends from the present one.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use shardgate_protocol::Id;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use super::finder::Finder;
use super::questions::Asker;
use crate::catalog::{Catalog, Change};
use crate::encoding::{decode, sized};
use crate::rpc::{Event, LeaderRequest, Link, Request, ToNode};
use crate::state::{Position, Step};

const RECONNECT_PAUSE: Duration = Duration::from_millis(10);
const ERROR_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Follower {
    pub member: Id,
    pub finder: Arc<Finder>,
    pub catalog: watch::Sender<Arc<Catalog>>,
    /// The connection whose watch was last accepted.
    pub links: watch::Sender<Option<Link>>,
    pub asker: Asker,
    pub removed: CancellationToken,
    pub position: Option<Position>,
}

enum Ending {
    Disconnected,
    Diverged,
}

impl Follower {
    pub async fn run(mut self) {
        loop {
            let ending = match self.finder.find().await {
                Ok((link, events)) => {
                    let ending = self.follow(&link, events).await;
                    link.close();
                    self.asker.withdraw_all();
                    ending
                }
                Err(refused) => Err(io::Error::other(refused)),
            };
            match ending {
                Ok(Ending::Disconnected) => sleep(RECONNECT_PAUSE).await,
                Ok(Ending::Diverged) => break,
                Err(error) => {
                    warn!(%error, "can't follow the catalog; keeping the last one");
                    sleep(ERROR_PAUSE).await;
                }
            }
        }
        error!(
            version = self.catalog.borrow().version,
            "the config store was restored or went back to an older state; this member must join again"
        );
        self.removed.cancel();
    }

    async fn follow(&mut self, link: &Link, mut events: mpsc::Receiver<Event>) -> io::Result<Ending> {
        let request = LeaderRequest::Watch { member: self.member, from: self.position };
        let mut watching = std::pin::pin!(link.call::<()>(Request::Leader(request)));
        loop {
            tokio::select! {
                biased;
                Some(event) = events.recv() => self.handle(link, event).await?,
                ended = &mut watching => return Ok(ended.map_or(Ending::Disconnected, |()| Ending::Diverged)),
            }
        }
    }

    async fn handle(&mut self, link: &Link, event: Event) -> io::Result<()> {
        match event {
            Event::Nodes(addresses) => {
                self.finder.learn(addresses);
                self.links.send_replace(Some(link.clone()));
            }
            Event::Catalog { position, catalog } => {
                let catalog = sized(catalog.len(), move || decode(&catalog)).await?;
                self.publish(link, position, catalog);
            }
            Event::Step(step) => {
                let (position, catalog) = self.step(step).await?;
                self.publish(link, position, catalog);
            }
            Event::Ask(number, question) => self.asker.ask(link, number, question),
            Event::Withdraw(number) => self.asker.withdraw(number),
        }
        Ok(())
    }

    async fn step(&self, Step { version, stamp, change }: Step) -> io::Result<(Position, Catalog)> {
        let previous = self.position.filter(|position| position.version + 1 == version);
        let previous =
            previous.ok_or_else(|| io::Error::other(format!("change {version} came out of order")))?;
        let catalog = self.catalog.borrow().clone();
        let applying = sized(change.len(), move || {
            catalog.apply(&decode::<Change>(&change)?).map_err(|refusal| {
                io::Error::other(format!("change {version} fails here with code {}", refusal.code.0))
            })
        });
        Ok((Position { version, stamp, ..previous }, applying.await?))
    }

    fn publish(&mut self, link: &Link, position: Position, catalog: Catalog) {
        if !catalog.members.contains_key(&self.member) {
            self.removed.cancel();
        }
        self.position = Some(position);
        self.catalog.send_replace(Arc::new(catalog));
        link.tell(ToNode::Has(position.version));
    }
}
