//! One attempt at a statement that goes step by step: read, decide, and write if what was read still holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::future::join_all;
use futures::join;
use shardgate_backend::records::entries::Claimant;
use shardgate_config_store::catalog::{Catalog, Collection, ShardName};
use shardgate_protocol::{Code, Doc, Document, Error, KeySet, Result};

use super::outcome::Outcome;
use super::plan::{self, Reach};
use super::preview::preview;
use super::statement::{Statement, Update, same_id, unchanged};
use super::{Write, collision, effect, key_change, locate, retry};
use crate::gate::{Access, Ticket, Touch};
use crate::index::{self, Grant, Guard, Lease};
use crate::target::{self, Target};

/// It plans by one snapshot, whose ticket it holds.
pub(super) struct Attempt<'a> {
    write: Write<'a>,
    index: usize,
    statement: Statement<'a>,
    ticket: Ticket,
    collection: Arc<Collection>,
    reach: Reach<'a>,
    sent: AtomicBool,
}

pub(super) enum Admitted<'a> {
    Sharded(Attempt<'a>),
    /// The collection has been dropped or unsharded meanwhile, and the statement has run as it is.
    Done(Outcome),
}

pub(super) enum Step {
    Done(Outcome),
    /// Another write got to the document first.
    Raced,
    /// An upsert's insert met a duplicate key, perhaps of a document that its filter now matches.
    Collided(Outcome),
    /// A hidden copy is in the way.
    Blocked,
    /// Another write is claiming one of its terms.
    Busy(Claimant),
    Relocate(key_change::Change),
}

pub(super) async fn admit<'a>(
    write: Write<'a>,
    index: usize,
    statement: Statement<'a>,
) -> Result<Admitted<'a>> {
    let namespace = &write.batch.namespace;
    let plan = |catalog: &Arc<Catalog>| {
        let Some(collection) = catalog.collections.get(namespace) else {
            return Ok((None, vec![Touch::whole(namespace)]));
        };
        let reach = Reach::of(catalog, collection, &statement)?;
        let keys = if reach.changes_key || statement.upsert { KeySet::all() } else { reach.keys.clone() };
        Ok((Some((collection.clone(), reach)), vec![Touch::keys(namespace, keys)]))
    };
    let (ticket, planned) = write.request.admit(Access::Write, plan).await?;
    ticket.note_nothing();
    let Some((collection, reach)) = planned else {
        let shard = target::primary(ticket.catalog(), namespace.db())?;
        let part = vec![(index, statement.fields.to_document())];
        return write.deliver(&ticket, shard, &part).await.map(Admitted::Done);
    };
    write.request.proxy.writes.count(namespace, statement.fields.as_bytes().len());
    Ok(Admitted::Sharded(Attempt { write, index, statement, ticket, collection, reach, sent: false.into() }))
}

impl Attempt<'_> {
    pub fn has_sent(&self) -> bool {
        self.sent.load(Relaxed)
    }

    /// Runs a `multi` statement, but for its upsert. If each document has to be computed, returns a
    /// filter for each in place of writing it.
    pub async fn run_many(&self) -> Result<(Outcome, Vec<Document>)> {
        let Attempt { write, statement, ticket, collection, reach, .. } = self;
        let mut total = Outcome::default();
        let mut documents = Vec::new();
        let targets = self.targets().await;
        if reach.needs_preview() {
            documents = locate::all(*write, ticket, collection, &targets, statement).await?;
            total = self.miss().await?;
        } else {
            if write.frees_terms(collection) {
                self.guard()
                    .await?
                    .free(&locate::keys(*write, ticket, collection, &targets, statement).await?)?;
            }
            ticket.note(&collection.namespace, &reach.keys, reach.note(collection, statement));
            let send = |target: &Target| statement.only(plan::visible(target, Document::default()).doc());
            let sending: Vec<_> =
                targets.iter().map(|target| self.send(&target.shard, send(target))).collect();
            for outcome in join_all(sending).await {
                total.add(outcome?);
            }
        }
        Ok((total, documents))
    }

    /// Runs a statement for one document.
    pub async fn run(&self) -> Result<Step> {
        let Attempt { write, statement, ticket, collection, reach, .. } = self;
        let could_stray = reach.targets.len() > 1 || reach.changes_key || statement.upsert;
        // An `_id` names one document, and a resend finds the same one or none.
        let by_id = effect::equality(statement.filter, "_id").is_some();
        let (targets, frees) = (self.targets().await, write.frees_terms(collection));
        let (earlier, found) = join!(
            async { if could_stray { self.claim(!by_id).await } else { Ok(None) } },
            locate::first(*write, ticket, &targets, statement, reach.needs_preview() || frees),
        );
        if let Some(first) = earlier? {
            return Ok(Step::Done(first));
        }
        match found? {
            Some((target, before)) if reach.needs_preview() => self.rewrite(target, before).await,
            Some((target, before)) if frees => {
                self.guard().await?.free(std::slice::from_ref(&before))?;
                self.write_in_place(target, before.doc()).await
            }
            Some((target, id)) => self.write_in_place(target, id.doc()).await,
            None if statement.upsert => self.insert().await,
            None => self.miss().await.map(Step::Done),
        }
    }

    /// Its targets, less those where a global index knows of no match.
    async fn targets(&self) -> Vec<Target> {
        let Attempt { write, statement, ticket, collection, reach, .. } = self;
        let mut targets = reach.targets.clone();
        index::narrow(write.request, ticket, collection, &mut targets, statement.filter, statement.collation)
            .await;
        targets
    }

    async fn guard(&self) -> Result<Guard<'_>> {
        let Attempt { write, statement, ticket, collection, reach, .. } = self;
        let action = if statement.update.is_some() { "update" } else { "remove" };
        Guard::new(write.request, ticket, &reach.targets[0].shard, collection, action).await
    }

    /// Claims the terms that `after` holds in global indexes. If it can't have them, that is the
    /// statement's outcome, unless an earlier send has run it.
    async fn secure(
        &self,
        before: Option<&Document>,
        after: &Document,
    ) -> Result<Result<Option<Arc<Lease>>, Step>> {
        if self.collection.indexes.is_empty() {
            return Ok(Ok(None));
        }
        let refusal = match Box::pin(self.guard().await?.secure(before, after)).await? {
            Grant::Busy(other) => return Ok(Err(Step::Busy(other))),
            Grant::Decided(mut verdicts, lease) => match verdicts.remove(0) {
                Ok(()) => return Ok(Ok(Some(lease))),
                Err(refusal) => refusal,
            },
        };
        let checked = self.miss().await?;
        let refused = Outcome { began: true, ..Outcome::failed(self.index, refusal) };
        Ok(Err(match before {
            _ if !checked.missed() => Step::Done(checked),
            // Under a key that another write has just given it, the document is its own duplicate.
            Some(before) if !self.still_finds(before).await? => Step::Raced,
            Some(_) => Step::Done(refused),
            None => Step::Collided(refused),
        }))
    }

    async fn still_finds(&self, before: &Document) -> Result<bool> {
        let Attempt { write, statement, ticket, reach, .. } = self;
        let same = statement.for_one(unchanged(before.doc()).doc());
        let same = Statement::parse(statement.op, same.doc())?;
        Ok(locate::first(*write, ticket, &reach.targets, &same, false).await?.is_some())
    }

    /// Takes the session's claim at the statement's home. If another send has it, returns that one's result.
    async fn claim(&self, lasting: bool) -> Result<Option<Outcome>> {
        let Attempt { write, ticket, collection, reach, .. } = self;
        let Some(retry) = write.retry else { return Ok(None) };
        match retry.claim_for_itself(write.request, ticket, reach.home(collection), lasting).await {
            Err(error) if retry.is_resend() => {
                let shards = ticket.catalog().shards.keys().cloned().collect();
                retry::probe_all(*write, retry, ticket, shards, self.index)
                    .await
                    .unwrap_or(None)
                    .map(Some)
                    .ok_or(error)
            }
            claimed => claimed.map(|_| None),
        }
    }

    /// For a statement that changes no key.
    async fn write_in_place(&self, target: &Target, id: Doc<'_>) -> Result<Step> {
        let Attempt { statement, ticket, collection, .. } = self;
        let condition = if statement.projects_by_position() {
            same_id(id)
        } else if locate::is_choosy(statement)
            || !collection.moves.is_empty()
            || self.write.frees_terms(collection)
        {
            plan::visible(target, statement.naming(id))
        } else {
            // Any match on that shard will do, so that rivals for one document don't all fail but one.
            plan::visible(target, Document::default())
        };
        ticket.note(&collection.namespace, &self.reach.keys, plan::note_of(id));
        self.send(&target.shard, statement.only(condition.doc())).await.map(unless_raced)
    }

    /// For a statement that may change the key or the terms of `before`.
    async fn rewrite(&self, target: &Target, before: Document) -> Result<Step> {
        let Attempt { write, statement, ticket, collection, .. } = self;
        let after = self.preview(&target.shard, Some(&before)).await?;
        let Some(owner) = self.owner_of(&after)? else { return Ok(Step::Blocked) };
        let lease = match self.secure(Some(&before), &after).await? {
            Ok(lease) => lease,
            Err(step) => return Ok(step),
        };
        if *owner != target.shard {
            if collection.is_building_index() {
                let what =
                    "moving a document to another shard by changing its key while a global index is built";
                return Err(Error::unsupported(what));
            }
            if write.request.transaction.is_some() {
                let what = format!(
                    "changing a shard key in a transaction if that moves the document to another shard ({owner})"
                );
                return Err(Error::unsupported(what));
            }
            // The migrator writes with our account, so the user's right to must be shown first.
            let checked = self.miss().await?;
            if !checked.missed() {
                return Ok(Step::Done(checked));
            }
            if let Some(first) = self.claim(true).await? {
                return Ok(Step::Done(first));
            }
            let change = key_change::prepare(*write, ticket, &target.shard, statement, before, after).await?;
            let indexes = collection.indexes.iter().map(|index| index.id).collect();
            return Ok(Step::Relocate(key_change::Change { lease, indexes, ..change }));
        }
        // A cursor from before a move reads the range on the donor and the rest here, so it would meet
        // a document that crosses the range's edge twice, or not at all.
        let keys = [collection.key.key_of(before.doc()).ok(), collection.key.key_of(after.doc()).ok()];
        if keys[0] != keys[1]
            && keys.iter().flatten().any(|key| collection.has_left_copy(key, before.get("_id")))
        {
            return Ok(Step::Blocked);
        }
        let by_position = statement.projects_by_position();
        let worded = match statement.update {
            Some(Update::Replacement(_)) if by_position && !self.reach.changes_terms => {
                statement.only(same_id(before.doc()).doc())
            }
            // Only the terms that `before` lacks have been claimed.
            Some(Update::Replacement(_)) if lease.is_none() => {
                statement.only(plan::visible(target, statement.naming(before.doc())).doc())
            }
            _ if by_position => {
                return Err(Error::unsupported(
                    "a positional projection where the shard key or a global index's field may change",
                ));
            }
            Some(update) if !effect::varies(update) => statement.only(unchanged(before.doc()).doc()),
            _ => statement.replacing(unchanged(before.doc()).doc(), after.doc()),
        };
        ticket.note(&collection.namespace, &KeySet::all(), plan::note_of(before.doc()));
        self.send(owner, worded).await.map(unless_raced)
    }

    /// For an upsert that matches nothing.
    async fn insert(&self) -> Result<Step> {
        let Attempt { write, statement, ticket, collection, reach, .. } = self;
        let document = self.preview(&reach.targets[0].shard, None).await?;
        let Some(owner) = self.owner_of(&document)? else { return Ok(Step::Blocked) };
        if let Err(step) = self.secure(None, &document).await? {
            return Ok(step);
        }
        ticket.note(&collection.namespace, &KeySet::all(), plan::note_of(document.doc()));
        let mut outcome = self.send(owner, statement.inserting(document.doc())).await?;
        if !outcome.errors.iter().any(|(_, error)| error.code == Code::DUPLICATE_KEY) {
            return Ok(Step::Done(outcome));
        }
        let blocked =
            collision::take_blocked(*write, ticket, owner, &mut outcome, Some(document.doc())).await;
        Ok(if blocked.is_empty() { Step::Collided(outcome) } else { Step::Blocked })
    }

    /// Has a shard check the statement and shape its reply.
    async fn miss(&self) -> Result<Outcome> {
        self.send(&self.reach.targets[0].shard, self.statement.missing()).await
    }

    async fn preview(&self, shard: &ShardName, before: Option<&Document>) -> Result<Document> {
        let Attempt { write, statement, ticket, collection, .. } = self;
        preview(write.request, ticket, shard, collection, statement, write.batch.variables(), before).await
    }

    /// The shard for a computed document, unless it would be hidden there for now.
    fn owner_of(&self, document: &Document) -> Result<Option<&ShardName>> {
        let mut order = Vec::new();
        let owner =
            plan::place(&self.collection, document.doc(), &mut order).map_err(|error| match error.code {
                Code::SHARD_KEY_NOT_FOUND => Error { code: Code::NOT_SINGLE_VALUE_FIELD, ..error },
                _ => error,
            })?;
        Ok(plan::hides(&self.collection, owner, &order, document.doc()).is_none().then_some(owner))
    }

    async fn send(&self, shard: &ShardName, statement: Document) -> Result<Outcome> {
        self.sent.store(true, Relaxed);
        self.write.deliver(&self.ticket, shard, &vec![(self.index, statement)]).await
    }
}

fn unless_raced(outcome: Outcome) -> Step {
    if outcome.missed() { Step::Raced } else { Step::Done(outcome) }
}
