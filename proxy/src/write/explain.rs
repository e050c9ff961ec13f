//! `explain` of a write: how each shard that it may reach would find the documents.

use std::sync::Arc;

use shardgate_config_store::catalog::Catalog;
use shardgate_protocol::{Code, Document, Error, Result};

use super::batch::Batch;
use super::bulk;
use super::statement::Op;
use crate::gate::Access;
use crate::target::{self, Target};
use crate::{Request, index, read};

/// `request` is the explained command.
pub(crate) async fn explain(request: Arc<Request>, verbosity: String) -> Result<Document> {
    let batches =
        if request.spec.name == "bulkWrite" { bulk::parse(&request)? } else { vec![Batch::parse(&request)?] };
    let batch = match &batches[..] {
        [batch] if batch.op == Op::Insert => return Err(Error::unsupported("explain of an insert")),
        [batch] if batch.statements.len() == 1 => batch,
        _ => return Err(Error::new(Code::INVALID_LENGTH, "explained write batches must be of size 1")),
    };
    let statement = batch.statement(0)?;
    let plan = |catalog: &Arc<Catalog>| {
        let (route, touch) = target::route(catalog, &batch.namespace, statement.filter, statement.collation)?;
        Ok((route, vec![touch]))
    };
    // Only a primary explains a write.
    let (ticket, mut route) = request.admit(Access::Write, plan).await?;
    ticket.note_nothing();
    let mut global_index = None;
    if let Some(collection) = &route.collection {
        let (filter, collation) = (statement.filter, statement.collation);
        global_index =
            index::narrow(&request, &ticket, collection, &mut route.targets, filter, collation).await;
    }
    let for_shard = |Target { shard, hidden }: &Target| {
        let worded = hidden
            .as_ref()
            .map_or_else(|| batch.statements[0].clone(), |hidden| statement.only(hidden.doc()));
        (shard.clone(), batch.command(&vec![(0, worded)], None).inlined())
    };
    let single = batch.op == Op::FindAndModify && route.targets.len() == 1;
    let stage = if single { "SINGLE_SHARD" } else { "SHARD_WRITE" };
    read::explain_on(&request, &ticket, stage, route.targets.iter().map(for_shard).collect(), &verbosity)
        .await
        .map(|reply| index::explained(reply, global_index))
}
