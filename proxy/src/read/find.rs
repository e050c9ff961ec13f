//! `find`: forwarded to one shard, or scattered and merged.

use std::sync::Arc;

use futures::future::try_join_all;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Doc, Document, Element, Result, doc};

use super::Read;
use super::fields::{is_top_level, keeps};
use super::point::{self, Outcome, Shape};
use crate::cursor::{self, BoxStream, FIRST_BATCH, Paging, SORT_KEY, SortKeys};
use crate::target::Target;
use crate::{Request, aggregate, cluster};

/// Where a filter can't leave hidden documents out, the shard says in this field whether it owns each.
const OWNED: &str = "__shardgateOwned";

pub(super) async fn run(request: Arc<Request>) -> Result<Document> {
    if request.db == "config" {
        return Box::pin(cluster::config::read(request)).await;
    }
    let Some(read) = Read::admit(&request).await? else {
        return Box::pin(aggregate::read_as_pipeline(request.clone())).await;
    };
    let shape = point::shape(&read);
    match &read.route.targets[..] {
        [target] if target.hidden.is_none() || !is_positional(request.body()) => {
            let _flight = match point::share(&read, shape.as_ref(), target).await {
                Outcome::Found(found) => return reply_unsorted(&read, Box::new(found)).await,
                Outcome::Alone(flight) => flight,
            };
            let command = read.for_target(&request.command.body, target);
            cursor::forward(&request, &read.ticket, &target.shard, command).await
        }
        targets if shape.is_some() => {
            let each = Vec::from_iter(targets.iter().map(|target| point_read(&read, shape.as_ref(), target)));
            reply_unsorted(&read, cursor::union(try_join_all(each).await?)).await
        }
        _ => Box::pin(scatter(read)).await,
    }
}

/// One shard's part of a point read that goes to several.
async fn point_read(read: &Read<'_>, shape: Option<&Shape>, target: &Target) -> Result<BoxStream> {
    let _flight = match point::share(read, shape, target).await {
        Outcome::Found(found) => return Ok(Box::new(found)),
        Outcome::Alone(flight) => flight,
    };
    cursor::open(
        read.request,
        &read.ticket,
        &target.shard,
        read.for_target(&read.request.command.body, target),
    )
    .await
}

async fn reply_unsorted(read: &Read<'_>, matches: BoxStream) -> Result<Document> {
    let (limit, paging) = wanted(read.request)?;
    let matches = cursor::window(matches, 0, limit);
    cursor::reply(read.request, Some(&read.ticket), read.namespace.clone(), matches, paging).await
}

/// The limit, and the first batch.
fn wanted(request: &Request) -> Result<(Option<usize>, Paging)> {
    let paging = Paging::from_find_options(request)?;
    Ok((request.count_option("limit")?.filter(|&limit| limit > 0), paging))
}

async fn scatter(read: Read<'_>) -> Result<Document> {
    let Read { request, ticket, .. } = &read;
    let Scatter { commands, descending, keys, marked, skip, limit, mut paging } = Scatter::plan(&read)?;
    let mut streams;
    if request.body().flag("allowPartialResults") {
        (streams, paging.partial) = cursor::open_reachable(request, ticket, commands).await?;
    } else {
        streams = cursor::open_all(request, ticket, commands).await?;
    }
    if marked {
        let owned = |document: Document| document.flag(OWNED).then(|| document.without(&[OWNED]).finish());
        streams = streams.into_iter().map(|stream| cursor::filter_map(stream, owned)).collect();
    }
    let merged = match descending {
        Some(descending) => cursor::merge_sorted(streams, keys, descending),
        None => cursor::union(streams),
    };
    cursor::reply(request, Some(ticket), read.namespace.clone(), cursor::window(merged, skip, limit), paging)
        .await
}

/// What each shard is asked, and what is done with the answers.
pub(super) struct Scatter {
    pub commands: Vec<(ShardName, Document)>,
    /// The direction of each sort key, if the results are merged in order.
    pub descending: Option<Vec<bool>>,
    keys: SortKeys,
    marked: bool,
    skip: usize,
    limit: Option<usize>,
    paging: Paging,
}

impl Scatter {
    pub fn plan(read: &Read<'_>) -> Result<Scatter> {
        let (request, body) = (read.request, read.request.body());
        let skip = request.count_option("skip")?.unwrap_or(0);
        let (limit, paging @ Paging { first, .. }) = wanted(request)?;
        let sort = request.doc_option("sort")?.filter(|sort| !sort.is_empty() && !sort.has("$natural"));
        let projection = request.doc_option("projection")?.unwrap_or_default();
        let fields = sort
            .filter(|_| !read.collated && !body.has("returnKey"))
            .and_then(|sort| kept_fields(sort, projection));
        let (key, descending) = match sort {
            Some(sort) => (fields.is_none().then_some("sortKey"), Some(cursor::descending(sort))),
            None if is_near(read.filter) => (Some("geoNearDistance"), Some(vec![false])),
            None => (None, None),
        };
        let keys = fields.map_or(SortKeys::Sent, SortKeys::Fields);
        let marked = is_positional(body) && read.route.targets.iter().any(|target| target.hidden.is_some());

        let mut projection = projection.without(&[]);
        projection.put(SORT_KEY, key.map(|key| doc! { "$meta" => key }));
        let mut command =
            body.without(&["skip", "limit", "batchSize", "singleBatch", "projection", "allowPartialResults"]);
        let beyond_skip = |count: usize| count.saturating_add(skip);
        command.put("limit", limit.filter(|_| !marked).map(beyond_skip));
        // The shards' first batches are held at once, so a large one is fetched in steps.
        let size = beyond_skip(first.unwrap_or(FIRST_BATCH));
        command.put("batchSize", if first == Some(0) { 0 } else { size.min(10 * FIRST_BATCH) });
        let finish = |mut command: Builder, mut projection: Builder| {
            command.put("projection", projection.finish()).finish()
        };
        let commands = if marked {
            let each = read.route.targets.iter().map(|target| {
                let (mut projection, always) = (projection.clone(), doc! { "$literal" => true });
                let hidden = target.hidden.as_ref().and_then(|hidden| hidden.get("$expr"));
                projection.put(OWNED, hidden.unwrap_or(always.doc().as_value()));
                (target.shard.clone(), finish(command.clone(), projection))
            });
            each.collect()
        } else {
            read.for_each_target(&finish(command, projection))
        };
        Ok(Scatter { commands, descending, keys, marked, skip, limit, paging })
    }
}

/// The fields of `sort`, if they are all at the top level and `projection` leaves them as they are.
fn kept_fields(sort: Doc<'_>, projection: Doc<'_>) -> Option<Vec<String>> {
    let kept = |field: Element<'_>| {
        let is_plain =
            field.value.kind().is_number() && is_top_level(field.name) && keeps(projection, field.name);
        str::from_utf8(field.name).ok().filter(|_| is_plain).map(String::from)
    };
    sort.iter().map(kept).collect()
}

/// `mongod` refuses the filter for hidden ranges beside a projection such as `{"items.$": 1}`.
fn is_positional(body: Doc<'_>) -> bool {
    fn within(projection: Doc<'_>) -> bool {
        projection.iter().any(|field| field.name.ends_with(b".$") || field.value.as_doc().is_some_and(within))
    }
    body.get_doc("projection").is_some_and(within)
}

/// Whether the filter orders its results by distance.
fn is_near(filter: Doc<'_>) -> bool {
    filter.iter().any(|condition| match condition.value.children() {
        Some(all) if condition.name == b"$and" => all.docs().any(is_near),
        Some(operators) => ["$near", "$nearSphere", "$geoNear"].iter().any(|near| operators.has(near)),
        None => false,
    })
}
