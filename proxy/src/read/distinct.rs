//! `distinct`, sorted as `mongod` sorts it.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardgate_protocol::{Array, Code, Document, Error, MAX_DOCUMENT_BYTES, Result, doc, order};

use super::{Read, evaluate};
use crate::Request;

pub(super) async fn run(request: Arc<Request>) -> Result<Document> {
    super::answer(&request, merge).await
}

async fn merge(read: Read<'_>) -> Result<Document> {
    let request = read.request;
    let replies = read.run_on_each(&request.command.body).await?;
    let mut sorted = BTreeMap::new();
    for value in
        replies.iter().filter_map(|reply| reply.get_array("values")).flat_map(|values| values.values())
    {
        sorted.entry(order::encoded(value)).or_insert(value);
    }
    let values: Array = sorted.into_values().collect();
    if values.size() > MAX_DOCUMENT_BYTES {
        return Err(Error::new(Code(17217), "distinct too big, 16mb cap"));
    }
    if !read.collated {
        return Ok(doc! { "values" => values, "ok" => 1.0 });
    }
    // Only a mongod can tell which strings a collation takes to be equal.
    let default = read.route.collection.as_ref().and_then(|collection| collection.portable_collation());
    let collation = request
        .doc_option("collation")?
        .filter(|given| !given.is_empty())
        .or(default.as_ref().map(Document::doc));
    let set = doc! { "$sortArray" => doc! { "input" => doc! { "$setUnion" => ["$values"] }, "sortBy" => 1 } };
    let stage = doc! { "$project" => doc! { "values" => set, "ok" => doc! { "$literal" => 1.0 } } };
    let mut replies =
        evaluate(request, &read.ticket, &[doc! { "values" => values }], &[stage], collation).await?;
    replies.pop().ok_or_else(|| Error::internal("a shard did not merge the distinct values"))
}
