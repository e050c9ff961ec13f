//! One shard's copy of a collection, as one primary sees it.
//!
//! Everything goes to the server that was primary when the side was opened, so that an election
//! or a restart shows as an error, at the latest in [`Side::confirm`].

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures::{Stream, TryStreamExt, try_join};
use shardgate_backend::records;
use shardgate_backend::{Login, Pin, Server, Shard};
use shardgate_config_store::catalog::{Collection, ShardName};
use shardgate_protocol::{
    Builder, Code, Command, Document, Error, Id, KeyPattern, Namespace, Result, cursor, doc,
};
use tokio_util::task::TaskTracker;

use super::index::KeyIndex;
use super::primacy::{self, Primacy};
use crate::context::Context;
use crate::listing;

/// Counts requests until they have ended on their server, even if their connection broke first.
#[derive(Clone)]
pub(crate) struct Requests(TaskTracker);

impl Requests {
    pub fn new() -> Requests {
        let tracker = TaskTracker::new();
        tracker.close();
        Requests(tracker)
    }

    pub async fn settled(&self) {
        self.0.wait().await;
    }
}

#[derive(Clone)]
pub(crate) struct Side {
    pub name: ShardName,
    pub shard: Arc<Shard>,
    pub namespace: Namespace,
    pub key: KeyPattern,
    /// An unsplittable collection has none, and is read in its natural order.
    pub index: Option<KeyIndex>,
    pub collated: bool,
    pub capped: bool,
    pub expires: bool,
    /// Clients may write here past the proxy.
    pub adopted: bool,
    /// The largest document read so far, from which batches are sized.
    pub largest: Arc<AtomicUsize>,
    write_concern: Document,
    uuid: Id,
    server: Arc<Server>,
    primacy: Primacy,
    requests: Requests,
}

impl Side {
    /// `None` if the shard has no such collection.
    pub async fn open(
        cx: &Context,
        name: &ShardName,
        collection: &Collection,
        requests: &Requests,
    ) -> Result<Option<Side>> {
        let (shard, namespace) = (cx.shard(name)?, &collection.namespace);
        let server = shard.primary().await?;
        let primacy = Primacy::read(&server).await?;
        primacy.announce(cx, name).await?;
        let filter = doc! { "name" => namespace.collection() };
        let listed =
            run(&server, doc! { "listCollections" => 1, "filter" => filter, "$db" => namespace.db() }, None)
                .await?;
        let Some(info) = cursor::first(&listed) else { return Ok(None) };
        let uuid = info.get_path("info.uuid").and_then(Id::from_value);
        let (Some(uuid), Some("collection")) = (uuid, info.get_str("type")) else {
            let kind = if info.get_str("type") == Some("view") { "view" } else { "time-series collection" };
            return Err(Error::unsupported(format_args!("moving the {kind} {namespace} between shards")));
        };
        let options = info.get_doc("options").unwrap_or_default();
        if options.has("encryptedFields") {
            return Err(Error::unsupported(format_args!(
                "moving {namespace}, which uses queryable encryption"
            )));
        }
        let indexes = listing::indexes(&shard, namespace).await?;
        let index = (!collection.unsplittable)
            .then(|| KeyIndex::choose(&indexes, &collection.key, namespace, name.as_str()))
            .transpose()?;
        Ok(Some(Side {
            name: name.clone(),
            shard,
            namespace: namespace.clone(),
            key: collection.key.clone(),
            index,
            collated: options.has("collation"),
            capped: options.flag("capped"),
            expires: indexes
                .iter()
                .map(Document::doc)
                .chain([options])
                .any(|spec| spec.has("expireAfterSeconds")),
            adopted: cx.catalog().shard(name)?.adopted,
            largest: Arc::default(),
            write_concern: records::durable(),
            uuid,
            server,
            primacy,
            requests: requests.clone(),
        }))
    }

    pub async fn require(
        cx: &Context,
        name: &ShardName,
        collection: &Collection,
        requests: &Requests,
    ) -> Result<Side> {
        Side::open(cx, name, collection, requests).await?.ok_or_else(|| {
            let message = format!("shard {name} has no collection {}", collection.namespace);
            Error::new(Code::NAMESPACE_NOT_FOUND, message)
        })
    }

    /// The start of a command on the collection, which fails if it has been dropped or replaced.
    pub fn command(&self, name: &str) -> Builder {
        let mut command = Builder::new();
        command.put(name, self.namespace.collection()).put("$db", self.namespace.db());
        command.put("collectionUUID", self.uuid);
        command
    }

    pub async fn read(&self, command: Document) -> Result<Document> {
        run(&self.server, command, None).await
    }

    /// Makes the write durable on a majority. Its write errors are left to the caller.
    pub async fn write(&self, command: impl Into<Command>) -> Result<Document> {
        let mut command = command.into();
        command.body = command.body.with("writeConcern", &self.write_concern);
        let pin: Pin = Arc::new(self.requests.0.token());
        let reply = run(&self.server, command, Some(&pin)).await?;
        if let Some(error) = reply.get_doc("writeConcernError") {
            return Err(Error::from_doc(error));
        }
        Ok(reply)
    }

    /// Writes each of `batches` through the side that `write` is given. Only a [`Side::confirm`] afterwards
    /// shows that all are durable.
    ///
    /// Two writers in one collection would fight over its pages. So there is one, which doesn't wait for
    /// the journal or a majority, and beside each batch goes a seal that waits for the one before.
    pub async fn write_each<F: Future<Output = Result<()>>>(
        &self,
        mut batches: impl Stream<Item = Result<Vec<Document>>> + Unpin,
        write: impl Fn(Arc<Side>, Vec<Document>) -> F,
    ) -> Result<()> {
        let hasty = Arc::new(Side { write_concern: doc! { "w" => 1 }, ..self.clone() });
        let (mut next, mut has_written) = (batches.try_next().await?, false);
        let seal_if = async |wanted| if wanted { self.seal().await } else { Ok(()) };
        while let Some(batch) = next {
            (next, ..) = try_join!(batches.try_next(), write(hasty.clone(), batch), seal_if(has_written))?;
            has_written = true;
        }
        seal_if(has_written).await
    }

    /// Makes durable whatever has been read here. Only the one true primary can.
    pub async fn seal(&self) -> Result<()> {
        Error::check_write(self.write(primacy::seal()).await?.doc())
    }

    /// Shows that no other server has been primary. A deposed one may not know it until it writes.
    pub async fn prove_primary(&self) -> Result<()> {
        if self.primacy.has_peers { self.seal().await } else { Ok(()) }
    }

    /// Fails if the server has restarted or had an election, either of which can undo what was read.
    pub async fn confirm(&self) -> Result<()> {
        self.primacy.confirm(&self.server).await
    }
}

/// Runs a command on one server with Shardgate's own account.
pub(super) async fn run(server: &Server, command: impl Into<Command>, pin: Option<&Pin>) -> Result<Document> {
    let reply = server.send(&Login::own(), &command.into(), pin).await?;
    Error::check(reply.doc()).map(|()| reply)
}
