//! Reading a cursor with Shardgate's own account.

use std::sync::Arc;

use shardgate_protocol::{Doc, Document, Result, cursor, doc};

use crate::Server;

/// Dropping it kills the server's cursor.
pub struct Cursor {
    server: Arc<Server>,
    /// `{id, ns}`, as the server last gave them.
    position: Document,
    unread: Vec<Document>,
    /// Repeated on each `getMore`.
    batch_size: Option<i64>,
    session: Option<Document>,
}

impl Cursor {
    /// Runs a command that returns a cursor, such as `find`, `aggregate` or `listIndexes`.
    pub async fn open(server: Arc<Server>, command: Document) -> Result<Cursor> {
        let batch_size = command.get("batchSize").or(command.get_path("cursor.batchSize"));
        let batch_size = batch_size.and_then(|size| size.as_i64()).filter(|&size| size > 0);
        let session = command.get_doc("lsid").map(Doc::to_document);
        let reply = server.run(command).await?;
        Ok(Cursor {
            server,
            position: position(&reply),
            unread: cursor::documents(&reply)?,
            batch_size,
            session,
        })
    }

    /// Never an empty batch. The documents share the reply's buffer.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Document>>> {
        while self.unread.is_empty() {
            let Some((id, db, collection)) = parts(self.position.doc()) else { return Ok(None) };
            let more = doc! {
                "getMore" => id,
                "collection" => collection,
                "batchSize" => self.batch_size,
                "lsid" => &self.session,
                "$db" => db,
            };
            let reply = self.server.run(more).await?;
            (self.position, self.unread) = (position(&reply), cursor::documents(&reply)?);
        }
        Ok(Some(std::mem::take(&mut self.unread)))
    }

    pub async fn collect(mut self) -> Result<Vec<Document>> {
        let mut all = Vec::new();
        while let Some(batch) = self.next_batch().await? {
            all.extend(batch);
        }
        Ok(all)
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        let kill = kill_command(doc! { "cursor" => &self.position }.doc());
        if let (Some(kill), Ok(runtime)) = (kill, tokio::runtime::Handle::try_current()) {
            let server = Arc::clone(&self.server);
            // If this fails, the server times the cursor out.
            self.server.site.member.tasks.spawn_on(async move { server.run(kill).await.ok() }, &runtime);
        }
    }
}

/// What kills the cursor that a reply leaves open, if it leaves one.
pub(crate) fn kill_command(reply: Doc<'_>) -> Option<Document> {
    let (id, db, collection) = parts(reply.get_doc("cursor")?)?;
    Some(doc! { "killCursors" => collection, "cursors" => [id], "$db" => db })
}

fn position(reply: &Document) -> Document {
    doc! { "id" => reply.get_path("cursor.id"), "ns" => reply.get_path("cursor.ns") }
}

fn parts(cursor: Doc<'_>) -> Option<(i64, &str, &str)> {
    let (db, collection) = cursor.get_str("ns")?.split_once('.')?;
    Some((cursor.get_i64("id").filter(|&id| id != 0)?, db, collection))
}
