//! The terms that documents hold in a global index, with a server's help where only it can tell.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use shardgate_protocol::index::{Holder, IndexSpec, Term, has_text, root};
use shardgate_protocol::{
    Array, Builder, Code, Document, Error, INTERNAL_DB, KeyPattern, Namespace, Result, doc,
};

use crate::records::durable;
use crate::{Cursor, Shard};

const INCOMPATIBLE_COLLATION_VERSION: Code = Code(161);
/// How much goes into one command.
const BATCH_BYTES: usize = 4 << 20;

/// A term, with the key that it stands for.
pub type Held = (Term, Document);

/// Works out terms for one index.
pub struct Terms<'a> {
    pub spec: &'a IndexSpec,
    /// Asked in turn until one answers. Collation keys depend on the server's ICU version, which
    /// the index's collation names, so a server with another one refuses.
    pub evaluators: Vec<Arc<Shard>>,
}

impl Terms<'_> {
    /// Each document's distinct terms, or why `mongod` can't index it.
    pub async fn of(&self, documents: &[Document]) -> Result<Vec<Result<Vec<Held>>>> {
        let listed = self.listed(documents).await?;
        let keys: Vec<_> = (documents.iter().zip(listed))
            .map(|(document, listed)| if listed { self.spec.keys(document.doc()) } else { Ok(Vec::new()) })
            .collect();
        let all: Vec<Document> = keys.iter().flatten().flatten().cloned().collect();
        let mut terms = self.of_keys(&all).await?.into_iter();
        let mut distinct = |keys: Vec<Document>| {
            let mut seen = HashSet::new();
            let held = keys.into_iter().zip(terms.by_ref()).map(|(key, term)| (term, key));
            held.filter(|(term, _)| seen.insert(*term)).collect()
        };
        Ok(keys.into_iter().map(|keys| keys.map(&mut distinct)).collect())
    }

    pub async fn of_keys(&self, keys: &[Document]) -> Result<Vec<Term>> {
        let Some(collation) = &self.spec.collation else {
            return Ok(keys.iter().map(|key| Term::of(key.doc(), |_| None)).collect());
        };
        let texts = keys.iter().flat_map(|key| key.doc().values()).filter(|value| has_text(*value));
        let rows: Vec<_> = texts.map(|value| doc! { "v" => value }).collect();
        let encode =
            doc! { "$_internalKeyStringValue" => doc! { "input" => "$v", "collation" => collation } };
        let encoded = self.evaluate(&rows, &[doc! { "$project" => doc! { "v" => encode } }]).await?;
        if encoded.len() != rows.len() {
            return Err(Error::internal("a shard left out a collation key"));
        }
        let mut encoded = encoded.iter().map(|row| row.get("v"));
        let term = |key| Term::of(Document::doc(key), |value| has_text(value).then(|| encoded.next()?)?);
        Ok(keys.iter().map(term).collect())
    }

    /// The documents on `shard` with these holders' `_id`s, hidden copies included, and their terms.
    ///
    /// With `lasting`, no crash or election can bring back a term that the result lacks.
    pub async fn held_on(
        &self,
        shard: &Shard,
        namespace: &Namespace,
        key: &KeyPattern,
        holders: &[Holder],
        lasting: bool,
    ) -> Result<Vec<(Holder, Vec<Held>)>> {
        let ids: Array = holders.iter().flat_map(|holder| holder.id.doc().values()).collect();
        let find = doc! {
            "find" => namespace.collection(),
            "filter" => doc! { "_id" => doc! { "$in" => ids } },
            "projection" => self.projection(key),
            "batchSize" => holders.len() + 1,
            "readConcern" => doc! { "level" => "local" },
            "$db" => namespace.db(),
        };
        let documents = if lasting { read_lasting(shard, find).await? } else { shard.read_all(find).await? };
        self.holdings(key, &documents).await
    }

    /// Each stored document's place and terms.
    pub async fn holdings(
        &self,
        key: &KeyPattern,
        documents: &[Document],
    ) -> Result<Vec<(Holder, Vec<Held>)>> {
        let terms = self.of(documents).await?;
        documents
            .iter()
            .zip(terms)
            .map(|(found, terms)| Ok((Holder::of(key, found.doc())?, terms?)))
            .collect()
    }

    /// The fields that a document's place and terms depend on.
    pub fn projection(&self, key: &KeyPattern) -> Document {
        let paths = self.spec.paths().into_iter().chain(key.fields().iter().map(|field| &field.path[..]));
        let mut projection = Builder::new();
        for name in paths.map(root).collect::<BTreeSet<_>>() {
            projection.put(name, 1);
        }
        projection.finish()
    }

    /// Which documents pass the partial filter.
    async fn listed(&self, documents: &[Document]) -> Result<Vec<bool>> {
        let Some(filter) = &self.spec.partial else { return Ok(vec![true; documents.len()]) };
        let read: Vec<_> = self.spec.partial_paths().into_iter().map(root).collect();
        // Longer than any field that the filter reads.
        let place = "n".repeat(read.iter().map(|name| name.len()).max().unwrap_or(0) + 1);
        let row = |(at, document): (usize, &Document)| {
            let fields = document.iter().filter(|field| read.contains(&field.key()));
            Builder::new().extend(fields).put(&place, at).finish()
        };
        let rows: Vec<_> = documents.iter().enumerate().map(row).collect();
        let stages = [doc! { "$match" => filter }, doc! { "$project" => doc! { "_id" => 0, place => 1 } }];
        let passed = self.evaluate(&rows, &stages).await?;
        let passed: HashSet<_> = passed.iter().filter_map(|row| row.get_i64(&place)).collect();
        Ok((0..documents.len() as i64).map(|at| passed.contains(&at)).collect())
    }

    async fn evaluate(&self, mut rows: &[Document], stages: &[Document]) -> Result<Vec<Document>> {
        let mut results = Vec::new();
        while !rows.is_empty() {
            let mut bytes = 0;
            let fit = rows.iter().take_while(|row| {
                bytes += row.as_bytes().len() + 8;
                bytes < BATCH_BYTES
            });
            let (batch, rest) = rows.split_at(fit.count().max(1));
            let source = doc! { "$documents" => doc! { "$literal" => batch } };
            let command = doc! {
                "aggregate" => 1,
                "pipeline" => [&[source], stages].concat(),
                "collation" => &self.spec.collation,
                "cursor" => doc! { "batchSize" => batch.len() + 1 },
                "$db" => INTERNAL_DB,
            };
            results.extend(self.on_any(command).await?);
            rows = rest;
        }
        Ok(results)
    }

    async fn on_any(&self, command: Document) -> Result<Vec<Document>> {
        let mut failure = Error::new(Code::SHARD_NOT_FOUND, "there is no shard");
        for shard in &self.evaluators {
            match shard.read_all(command.clone()).await {
                Err(error) if error.code == INCOMPATIBLE_COLLATION_VERSION || error.code.is_retryable() => {
                    failure = error;
                }
                result => return result,
            }
        }
        Err(failure.context(format!("no shard can work out the terms of index {}", self.spec.name)))
    }
}

/// Runs `find`, and returns once no crash or election can take back what it saw or missed.
pub async fn read_lasting(shard: &Shard, find: Document) -> Result<Vec<Document>> {
    let server = shard.primary().await?;
    let reign = || async {
        let hello = server.run(doc! { "hello" => 1, "$db" => "admin" }).await?;
        let process = hello.get_path("topologyVersion.processId");
        Ok::<_, Error>(doc! { "process" => process, "election" => hello.get("electionId") })
    };
    let began_in = reign().await?;
    let found = Cursor::open(server.clone(), find).await?.collect().await?;
    // A write that changes nothing still waits for its write concern.
    let nothing = [doc! { "q" => doc! { "_id" => 0 }, "limit" => 1 }];
    let flush =
        doc! { "delete" => "none", "deletes" => nothing, "writeConcern" => durable(), "$db" => INTERNAL_DB };
    Error::check_write(server.run(flush).await?.doc())?;
    if reign().await? != began_in {
        let message = format!("shard {} has restarted or changed its primary", shard.name());
        return Err(Error::new(Code::HOST_UNREACHABLE, message));
    }
    Ok(found)
}
