//! Where writes meet global indexes: a document gets its entries before it is sent.

use std::collections::{BTreeMap, HashSet};

use shardgate_backend::records::entries::Claimant;
use shardgate_config_store::catalog::{Collection, ShardName};
use shardgate_protocol::index::root;
use shardgate_protocol::{Doc, Document, Kind, Result};

use super::batch::Part;
use super::outcome::Outcome;
use super::plan::Segment;
use super::statement::{Op, Statement, Update};
use super::{Write, effect, retry};
use crate::gate::Ticket;
use crate::index::{Grant, Guard};

/// Whether a statement may give a stored document a term, or take one from it.
pub(super) fn changes_terms(collection: &Collection, statement: &Statement<'_>) -> bool {
    let Some(update) = statement.update else { return false };
    let mut paths =
        collection.indexes.iter().filter(|index| !index.spec.is_id()).flat_map(|it| it.spec.paths());
    // A position or `$[]` in an update's path, or a pipeline, may reach any part of an array.
    let is_position = |name: &str| name.starts_with(|first: char| first == '$' || first.is_ascii_digit());
    let by_name = matches!(update, Update::Operators(operators)
        if !operators.docs().flatten().any(|target| target.key().split('.').any(is_position)));
    paths.any(|path| effect::changes(update, if by_name { path } else { root(path) }, false, |_| false))
}

/// Whether the document that an upsert inserts may hold a term.
pub(super) fn inserts_terms(collection: &Collection, statement: &Statement<'_>) -> bool {
    fn names_id(document: Doc<'_>) -> bool {
        document
            .iter()
            .any(|it| effect::overlap("_id", it.key()) || it.value.children().is_some_and(names_id))
    }
    let gets_object_id = || match effect::equality(statement.filter, "_id") {
        Some(id) => id.kind() == Kind::ObjectId,
        None => !names_id(statement.fields) && !matches!(statement.update, Some(Update::Pipeline(_))),
    };
    collection.indexes.iter().any(|index| !(index.spec.skips_object_ids && gets_object_id()))
}

impl Write<'_> {
    /// Whether it deletes in a transaction, which may then give the documents' terms to others.
    pub(super) fn frees_terms(self, collection: &Collection) -> bool {
        let deletes = || self.batch.op == Op::Delete || self.batch.statements[0].flag("remove");
        self.request.transaction.is_some()
            && self.batch.op != Op::Insert
            && deletes()
            && collection.indexes.iter().any(|index| index.spec.unique)
    }

    /// Whether any of these statements inserts a document that may hold a term.
    pub(super) fn inserts_terms(self, collection: &Collection, statements: &[usize]) -> bool {
        let is_plain = |&index: &usize| {
            self.batch.statements[index].get("_id").is_some_and(|id| id.kind() == Kind::ObjectId)
        };
        self.batch.op == Op::Insert
            && collection
                .indexes
                .iter()
                .any(|it| !(it.spec.skips_object_ids && statements.iter().all(is_plain)))
    }

    /// Claims the terms of a segment's inserts, and cuts it down to those that may go. The result is
    /// that of the refused ones which an earlier send of this request has inserted, or else the
    /// write that the first one has to wait for.
    pub(super) async fn screen(
        self,
        ticket: &Ticket,
        collection: &Collection,
        segment: &mut Segment,
        pending: &[usize],
    ) -> Result<Result<Outcome, Claimant>> {
        let parts = segment.waves.iter().flatten();
        let placed: BTreeMap<usize, ShardName> = parts
            .flat_map(|(shard, part)| part.iter().map(move |(index, _)| (*index, shard.clone())))
            .collect();
        let Some(nearest) = placed.values().next() else { return Ok(Ok(Outcome::default())) };
        let order: Vec<usize> =
            pending[..segment.length].iter().copied().filter(|it| placed.contains_key(it)).collect();
        let documents: Vec<Document> =
            order.iter().map(|&index| self.batch.statements[index].clone()).collect();
        let stops = self.batch.ordered || self.request.transaction.is_some();
        let guard = Guard::new(self.request, ticket, nearest, collection, "insert").await?;
        let verdicts = match guard.screen(&documents, stops).await? {
            Grant::Decided(verdicts, _) => verdicts,
            Grant::Busy(other) => return Ok(Err(other)),
        };

        if let Some(undecided) = order.get(verdicts.len()) {
            segment.length = pending.iter().position(|index| index == undecided).unwrap_or(segment.length);
        }
        let covered: HashSet<_> = pending[..segment.length].iter().collect();
        let mut refused: BTreeMap<_, _> = order
            .iter()
            .zip(verdicts)
            .filter_map(|(index, verdict)| Some((*index, verdict.err()?)))
            .collect();
        for wave in &mut segment.waves {
            wave.iter_mut().for_each(|(_, part)| {
                part.retain(|it| covered.contains(&it.0) && !refused.contains_key(&it.0))
            });
            wave.retain(|(_, part)| !part.is_empty());
        }

        let mut recalled = Outcome::default();
        if let Some(retry) = self.retry {
            let mut parts: BTreeMap<_, Part> = BTreeMap::new();
            for index in refused.keys() {
                parts
                    .entry(&placed[index])
                    .or_default()
                    .push((*index, self.batch.statements[*index].clone()));
            }
            let mut unrun = HashSet::new();
            for (shard, part) in parts {
                let (outcome, rest) = retry::recall_on(self, retry, ticket, shard, &part).await?;
                recalled.add(outcome);
                unrun.extend(rest.into_iter().map(|(index, _)| index));
            }
            refused.retain(|index, _| unrun.contains(index));
        }
        segment.refused.retain(|(index, _)| covered.contains(index) && (!stops || refused.is_empty()));
        segment.refused.extend(refused);
        Ok(Ok(recalled))
    }
}
