//! `refineCollectionShardKey`: adds fields to a key. No document moves.

use shardgate_config_store::catalog::{Change, Collection, CollectionChange, Scope};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Code, Error, KeyPattern, Result, doc};

use super::copies::{check_uuid, survey};
use super::key_rules::{key_index, prepare};
use super::{Job, Outcome, scope_of};

pub(super) async fn run(job: &Job) -> Result<Outcome> {
    let (namespace, catalog) = (job.namespace()?, job.cx.catalog());
    let (collection, key) = (catalog.sharded(&namespace)?, KeyPattern::parse(job.document("key")?)?);
    if !key.fields().starts_with(collection.key.fields()) {
        let message =
            format!("the new shard key {key} does not start with the current one, {}", collection.key);
        return Err(Error::new(Code::INVALID_OPTIONS, message));
    }
    let mut outcome = Outcome::done();
    if key.fields() != collection.key.fields() {
        let change = Change::All(vec![
            CollectionChange::Refine { namespace: namespace.clone(), key: key.clone() }.into(),
        ]);
        // Once the hold stands, the change must not fail.
        catalog.apply(&change)?;
        check(job, collection, &key).await?;
        crate::index::adopt(&job.cx, &namespace, &key).await?;
        // Until the switch, a write may still put an array in one of the new fields.
        let is_ready = || async { check(job, collection, &key).await.map(|()| true) };
        job.switch(&Scope::Collection(namespace.clone()), catalog.primary(namespace.db())?, change, is_ready)
            .await?;
        let details = doc! { "oldKey" => collection.key.declared(), "newKey" => key.declared() };
        outcome = outcome.logged("refineCollectionShardKey.end", namespace.as_str(), details);
    }
    // A later move finds the cursors that it must wait for by their keys.
    job.outwait(&scope_of(&namespace), WaitsFor::Everything).await?;
    Ok(outcome)
}

async fn check(job: &Job, collection: &Collection, key: &KeyPattern) -> Result<()> {
    let copies = survey(&job.cx, &collection.namespace).await?;
    check_uuid(job.command().get("collectionUUID"), &collection.namespace, &copies)?;
    for copy in copies.iter().filter(|copy| collection.involves(&copy.shard)) {
        // Built here, it could end up on the empty shards alone.
        if key_index(key, copy, &copy.indexes(&job.cx).await?).is_none() {
            let message = format!(
                "Please create an index that starts with the proposed shard key: {}",
                key.ascending()
            );
            return Err(Error::new(Code::INVALID_OPTIONS, message));
        }
        prepare(&job.cx, copy, key, false).await?;
    }
    Ok(())
}
