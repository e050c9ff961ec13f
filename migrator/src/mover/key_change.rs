//! Changes a document's shard key across shards, as a move of that one document.
//!
//! The proxy has computed the new document. It is inserted hidden, and takes the old one's place
//! at the decision, provided that the old one is still what the proxy read.

use std::slice::from_ref;
use std::sync::Arc;
use std::time::Duration;

use futures::try_join;
use shardgate_backend::records::carried;
use shardgate_backend::records::decision;
use shardgate_config_store::catalog::{
    Catalog, Change, Collection, Decision, Hidden, Hold, HoldChange, MoveChange, Scope, ShardName, Version,
};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{
    Code, Document, Error, Id, Key, KeyPattern, KeyRange, Namespace, Result, Value, doc,
};

use super::cutover::{PATIENCE_MS, Steps, drive};
use super::machine::{Action, Event, Migration, Noted, Outcome, Slice};
use super::receipts::{self, Receipts};
use super::scan::id_of;
use super::side::{Requests, Side};
use super::{clean, is_transient};
use crate::context::Context;

/// How long one attempt waits for an old copy of its document to leave the recipient.
const COPY_GOES_WITHIN: Duration = Duration::from_secs(2);

struct Request {
    namespace: Namespace,
    attempt: Id,
    from: ShardName,
    before: Document,
    after: Document,
    validate: bool,
    /// The proxy that has claimed the new document's terms, and in which global indexes.
    member: Option<Id>,
    indexes: Vec<Id>,
}

/// Answers `{changeKey, attempt, from, before, after}` with whether the change was committed.
///
/// An error, like `committed: false`, means that nothing has changed.
pub(crate) async fn change_key(cx: &Context, command: &Document) -> Result<Document> {
    let malformed = || Error::bad_value("changeKey needs a namespace, attempt, from, before and after");
    let document = |name| command.get_doc(name).map(|part| command.share(part)).ok_or_else(malformed);
    let request = Request {
        namespace: Namespace::parse(command.get_str("changeKey").ok_or_else(malformed)?)?,
        attempt: command.get("attempt").and_then(Id::from_value).ok_or_else(malformed)?,
        from: command.get_str("from").ok_or_else(malformed)?.into(),
        before: document("before")?,
        after: document("after")?,
        validate: !command.flag("bypassDocumentValidation"),
        member: command.get("member").and_then(Id::from_value),
        indexes: command
            .get_array("indexes")
            .unwrap_or_default()
            .values()
            .filter_map(Id::from_value)
            .collect(),
    };
    let committed = cx.detached(run(cx.clone(), request)).await?;
    Ok(doc! { "committed" => committed, "ok" => 1.0 })
}

/// The question may be asked twice, in any order, so the answer is always the decision record's.
async fn run(cx: Context, request: Request) -> Result<bool> {
    let Request { namespace, attempt, from, .. } = &request;
    cx.until_verified().await;
    let mut _lock = None;
    let result = async {
        let plan = Plan::new(cx.catalog().collection(namespace)?, &request)?;
        _lock = Some(cx.lock_all(plan.scopes.clone()).await);
        let earlier = || async {
            let Ok(shard) = cx.shard(from) else { return Ok(true) };
            decision::exists(&shard, *attempt).await
        };
        if cx.persist(&format!("read a decision on shard {from}"), earlier).await {
            return Ok(false);
        }
        change(&cx, &request, plan).await
    };
    let result = result.await;
    if result == Ok(true)
        || cx.record_decision(from, *attempt, Decision::Abort, doc! {}).await == Decision::Commit
    {
        return Ok(true);
    }
    match result {
        Err(error) if is_transient(&error) => Ok(false),
        result => result,
    }
}

struct Plan {
    key: KeyPattern,
    old: KeyRange,
    new: KeyRange,
    scopes: Vec<Scope>,
}

impl Plan {
    fn new(collection: &Collection, request: &Request) -> Result<Plan> {
        let key = collection.key.clone();
        let (old, new) = (point(key.key_of(request.before.doc())?), point(key.key_of(request.after.doc())?));
        let scopes = vec![Scope::Ranges(request.namespace.clone(), vec![old.clone(), new.clone()])];
        Ok(Plan { key, old, new, scopes })
    }
}

async fn change(cx: &Context, request: &Request, Plan { key, old, new, scopes }: Plan) -> Result<bool> {
    let Request { namespace, attempt, from, before, after, .. } = request;
    let collection = Arc::clone(cx.catalog().collection(namespace)?);
    let to = collection.chunks.find(new.min.order()).owner.clone();
    if collection.key != key || collection.chunks.find(old.min.order()).owner != *from || to == *from {
        return Ok(false);
    }
    if !collection.indexes.iter().all(|index| index.ready && request.indexes.contains(&index.id)) {
        return Ok(false);
    }
    let hide = |shard: &ShardName, range, document: &Document| Hidden {
        document: Some(id_of(document.doc())),
        ..Hidden::new(shard.clone(), range, *attempt)
    };
    let (leaving, arriving) = (hide(from, old, before), hide(&to, new, after));
    let result = attempt_change(cx, request, &collection, scopes, leaving, arriving).await;
    // The reply waits for this, so that its client finds neither key hidden.
    clean::behind(cx.clone(), namespace.clone(), *attempt, async {}).await;
    receipts::discard(cx, &[from.clone(), to], doc! { "$eq" => attempt }).await;
    result
}

async fn attempt_change(
    cx: &Context,
    request: &Request,
    collection: &Collection,
    scopes: Vec<Scope>,
    leaving: Hidden,
    arriving: Hidden,
) -> Result<bool> {
    let (requests, namespace) = (Requests::new(), &request.namespace);
    let side = |hidden: &Hidden| {
        let (shard, requests) = (hidden.shard.clone(), &requests);
        async move { Side::require(cx, &shard, collection, requests).await }
    };
    let (donor, recipient) = try_join!(side(&leaving), side(&arriving))?;
    let on_commit = Change::All(vec![
        MoveChange::Unhide { namespace: namespace.clone(), hidden: arriving.clone() }.into(),
        MoveChange::Hide { namespace: namespace.clone(), hidden: leaving.clone() }.into(),
        MoveChange::Received(arriving.shard.clone()).into(),
    ]);
    let arbiter = Some(leaving.shard.clone());
    let hold = Hold { attempt: request.attempt, scopes, arbiter, patience_ms: PATIENCE_MS, on_commit };
    let mut steps = KeyChange { cx, request, donor, recipient, leaving, arriving, hold, version: 0 };
    let committed = drive(cx, Migration::new(1), &mut steps, &requests).await? == Outcome::Moved;
    cx.metrics.key_changes.inc_by(committed.into());
    Ok(committed)
}

struct KeyChange<'a> {
    cx: &'a Context,
    request: &'a Request,
    donor: Side,
    recipient: Side,
    leaving: Hidden,
    arriving: Hidden,
    hold: Hold,
    version: Version,
}

impl KeyChange<'_> {
    async fn check_unchanged(&self) -> Result<()> {
        let before = &self.request.before;
        let found = self.donor.with_ids(&[id_of(before.doc())]).all().await?;
        if found.contains(before) {
            Ok(())
        } else {
            Err(Error::new(Code::WRITE_CONFLICT, "the document has changed"))
        }
    }

    /// A document of the recipient's own with this `_id` must be neither hidden nor taken for our copy.
    async fn check_vacant(&self) -> Result<()> {
        let (Side { name, namespace, .. }, id) = (&self.recipient, id_of(self.request.after.doc()));
        let before = self.cx.catalog();
        let Some(occupant) = self.recipient.with_ids(from_ref(&id)).all().await?.pop() else { return Ok(()) };
        // Another move may have left a copy of this very document here, under a key that it once had.
        let order = self.recipient.order_of(occupant.doc())?;
        let is_copy = |catalog: &Catalog| {
            let mut copies = catalog.passing_copies(namespace, name, self.request.attempt);
            copies.any(|it| it.range.contains(&order) && it.document.as_ref().is_none_or(|only| *only == id))
        };
        if is_copy(&before) || is_copy(&self.cx.catalog()) {
            let _ = tokio::time::timeout(COPY_GOES_WITHIN, self.cx.catalog_where(|now| !is_copy(now))).await;
            return Err(copy_in_the_way());
        }
        let message = format!(
            "E11000 duplicate key error collection: {namespace} index: _id_ dup key: {id} on shard {name}"
        );
        let extra = doc! { "keyPattern" => doc! { "_id" => 1 }, "keyValue" => id };
        Err(Error { code: Code::DUPLICATE_KEY, message, extra })
    }

    async fn copy(&mut self) -> Result<()> {
        let Request { attempt, before, after, validate, .. } = self.request;
        self.check_vacant().await?;
        try_join!(
            Receipts { by: *attempt, slice_min: &self.leaving.range.min }.record(
                &self.donor,
                from_ref(before),
                &[]
            ),
            Receipts { by: *attempt, slice_min: &self.arriving.range.min }.record(
                &self.recipient,
                from_ref(after),
                &[]
            ),
            carried::carry(&self.donor.shard, &self.recipient.shard),
        )?;
        let Some(refused) = self.recipient.insert(from_ref(after), *validate).await?.pop() else {
            return Ok(());
        };
        // What is in the way is not our copy, even if it looks the same.
        let receipts = Receipts { by: *attempt, slice_min: &self.arriving.range.min };
        receipts.record(&self.recipient, &[], from_ref(after)).await?;
        if refused.error.extra.get_doc("keyPattern") != Some(doc! { "_id" => 1 }.doc()) {
            return Err(refused.error);
        }
        self.check_vacant().await.and(Err(copy_in_the_way()))
    }

    async fn seal(&mut self) -> Result<()> {
        // Claims lapse with their member. If it leaves later than this, whoever takes one meets the hold.
        let has_left = |member| !self.cx.catalog().members.contains_key(&member);
        if !self.request.indexes.is_empty() && self.request.member.is_none_or(has_left) {
            return Err(Error::new(Code::WRITE_CONFLICT, "the proxy that asked has left"));
        }
        self.check_unchanged().await?;
        try_join!(carried::carry(&self.donor.shard, &self.recipient.shard), self.donor.prove_primary())?;
        self.donor.confirm().await
    }
}

impl Steps for KeyChange<'_> {
    async fn perform(&mut self, action: Action) -> Result<Event> {
        let (cx, namespace) = (self.cx, self.request.namespace.clone());
        match action {
            Action::Begin => {
                self.check_unchanged().await?;
                self.check_vacant().await?;
                self.version =
                    cx.propose(MoveChange::Hide { namespace, hidden: self.arriving.clone() }).await?;
            }
            Action::AwaitReaders => {
                let scope = Scope::Ranges(namespace, vec![self.arriving.range.clone()]);
                cx.barrier(self.version, vec![scope], WaitsFor::Everything).await?;
            }
            Action::Copy => {
                self.copy().await?;
                return Ok(Event::Copied(Slice { last: true, ..Slice::default() }));
            }
            Action::Collect => return Ok(Event::Noted(Noted::Few)),
            Action::Hold => self.version = cx.propose(HoldChange::Place(Box::new(self.hold.clone()))).await?,
            Action::AwaitWriters => {
                cx.barrier(self.version, self.hold.scopes.clone(), WaitsFor::Writes).await?;
                return Ok(Event::Noted(Noted::Few));
            }
            Action::Seal(_) => self.seal().await?,
            // There are no notes to mend by, and no listed move to end.
            _ => {}
        }
        Ok(Event::Done)
    }

    fn hold(&self) -> Option<&Hold> {
        Some(&self.hold)
    }
}

/// The proxy starts again on this.
fn copy_in_the_way() -> Error {
    Error::new(Code::WRITE_CONFLICT, "an old copy of the document has yet to be deleted")
}

/// The range that holds `key` alone. One more value makes a bound just above it.
fn point(key: Key) -> KeyRange {
    let max = Key::from(key.doc().without(&[]).put("", Value::MAX_KEY).finish());
    KeyRange { min: key, max }
}
