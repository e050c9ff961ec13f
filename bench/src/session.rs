//! One connection that sends what a driver would, and turns every failure into an error.

use anyhow::{Context, Result};
use shardgate_protocol::{Builder, Command, Doc, Document, Error, Id, cursor, doc};
use shardgate_testkit::{PATIENCE, RawClient};

use crate::servers::Target;

pub const DB: &str = "bench";

pub struct Session {
    client: RawClient,
    lsid: Document,
    /// The last one used, where the server takes them.
    txn_number: Option<i64>,
    write_concern: Document,
}

impl Session {
    pub async fn open(target: &Target, majority: bool) -> Result<Session> {
        Ok(Session {
            client: connect(target).await?,
            lsid: doc! { "id" => Id::random() },
            txn_number: target.retries_writes.then_some(0),
            write_concern: if majority {
                doc! { "w" => "majority" }
            } else {
                doc! { "w" => 1 }
            },
        })
    }

    pub async fn reconnect(&mut self, target: &Target) -> Result<()> {
        self.client = connect(target).await?;
        Ok(())
    }

    pub async fn admin(&mut self, body: Document) -> Result<Document> {
        self.exchange(body.with("$db", "admin").into()).await
    }

    pub async fn run(&mut self, body: Document) -> Result<Document> {
        self.exchange(self.addressed(&body).finish().into()).await
    }

    /// A retryable write of the statements under `name`. Gives its `n`.
    pub async fn write(&mut self, body: Document, name: &str, statements: Vec<Document>) -> Result<i64> {
        self.txn_number = self.txn_number.map(|last| last + 1);
        let mut body = self.addressed(&body);
        let body = body.put("txnNumber", self.txn_number).put("writeConcern", &self.write_concern).finish();
        let reply = self.exchange(Command::from(body).with_sequence(name, statements)).await?;
        reply.get_i64("n").context("a write's reply has no n")
    }

    /// Runs a `find` or an `aggregate` to its end, and gives the number of documents that `check` passed.
    pub async fn read(
        &mut self,
        body: Document,
        mut check: impl FnMut(Doc<'_>) -> Result<()>,
    ) -> Result<i64> {
        let (mut reply, mut count) = (self.run(body.clone()).await?, 0);
        loop {
            for document in cursor::batch(&reply).docs() {
                check(document)?;
                count += 1;
            }
            let id = cursor::id(&reply).context("a reply has no cursor")?;
            if id == 0 {
                return Ok(count);
            }
            let collection = body.doc().first().map(|name| name.value);
            reply = self.run(doc! { "getMore" => id, "collection" => collection }).await?;
        }
    }

    fn addressed(&self, body: &Document) -> Builder {
        let mut whole = Builder::with_capacity(body.as_bytes().len() + 128);
        whole.extend(body.iter()).put("lsid", &self.lsid).put("$db", DB);
        whole
    }

    async fn exchange(&mut self, command: Command) -> Result<Document> {
        let reply = async {
            let reply = tokio::time::timeout(PATIENCE * 5, self.client.exchange(&command)).await??;
            Error::check_write(reply.doc())?;
            anyhow::Ok(reply)
        };
        reply.await.with_context(|| command.name().to_owned())
    }
}

async fn connect(target: &Target) -> Result<RawClient> {
    let mut client = RawClient::connect_with(&target.address, target.access).await?;
    Error::check(client.exchange(&doc! { "hello" => 1, "$db" => "admin" }.into()).await?.doc())?;
    Ok(client)
}
