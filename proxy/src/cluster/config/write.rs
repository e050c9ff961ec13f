//! Writes to `config.settings`, and to the two fields of `config.collections` that the shell's helpers set.

use std::sync::Arc;

use shardgate_config_store::catalog::{BalancingChange, Catalog, Change, CollectionChange, SettingsChange};
use shardgate_protocol::{Code, Doc, Document, Error, Result, Value, doc};

use super::documents::{describe_collection, visible};
use super::update;
use crate::Request;
use crate::auth::{self, Resource};
use crate::cluster::store::{latest, propose};
use crate::request::missing_field;

/// The most that a setting may take up in the catalog.
const MAX_SETTING_BYTES: usize = 4096;
const WRITABLE_FIELDS: [&str; 2] = ["noBalance", "enableAutoMerge"];

/// What one statement does.
#[derive(Default)]
struct Effect {
    matched: bool,
    upserted: Option<String>,
    change: Option<Change>,
}

/// `insert`, `update`, `delete` or `findAndModify` on the `config` database.
pub(crate) async fn write(request: Arc<Request>) -> Result<Document> {
    let (name, namespace) = (request.spec.name, request.namespace()?);
    let (field, action) = match (name, namespace.collection()) {
        ("insert", "settings") => ("documents", "insert"),
        ("update", "settings" | "collections") => ("updates", "update"),
        ("delete", "settings") => ("deletes", "remove"),
        _ => return Err(Error::unsupported(format_args!("{name} on {namespace}: use the cluster commands"))),
    };
    if request.transaction.is_some() {
        return Err(Error::new(
            Code::OPERATION_NOT_SUPPORTED_IN_TRANSACTION,
            "config can't be written in a transaction",
        ));
    }
    let (statements, resource) =
        (request.command.documents(field)?, Resource::Collection("config", namespace.collection()));
    auth::require_on(&request, resource, action).await?;
    if name == "update" && statements.iter().any(|statement| statement.flag("upsert")) {
        auth::require_on(&request, resource, "insert").await?;
    }
    let (mut count, mut modified, mut upserted, mut errors) = (0, 0, Vec::new(), Vec::new());
    for (index, statement) in statements.iter().enumerate() {
        match carry_out(&request, namespace.collection(), statement.doc()).await {
            Ok(effect) => {
                count += usize::from(effect.matched || effect.upserted.is_some());
                modified += usize::from(effect.matched && effect.change.is_some());
                upserted.extend(effect.upserted.map(|id| doc! { "index" => index, "_id" => id }));
            }
            Err(error) => errors.push(error.to_write_error(index)),
        }
        if !errors.is_empty() && request.body().get_bool("ordered") != Some(false) {
            break;
        }
    }
    Ok(doc! {
        "n" => count,
        "nModified" => (name == "update").then_some(modified),
        "upserted" => Some(upserted).filter(|upserted| name == "update" && !upserted.is_empty()),
        "writeErrors" => Some(errors).filter(|errors| !errors.is_empty()),
        "ok" => 1.0,
    })
}

async fn carry_out(request: &Request, collection: &str, statement: Doc<'_>) -> Result<Effect> {
    loop {
        let catalog = latest(&request.proxy).await?;
        let effect = match collection {
            "settings" => on_settings(&catalog, request.spec.name, statement)?,
            _ => on_collections(&catalog, statement)?,
        };
        let Some(change) = effect.change.clone() else { return Ok(effect) };
        match propose(request, change).await {
            Err(error) if error.code == Code::WRITE_CONFLICT => {}
            outcome => return outcome.map(|_| effect),
        }
    }
}

fn on_settings(catalog: &Catalog, command: &str, statement: Doc<'_>) -> Result<Effect> {
    let id = if command == "insert" {
        statement.get_str("_id").unwrap_or_default()
    } else {
        chosen_id(statement)?
    };
    let old = catalog.settings.documents.get(id);
    let new = match command {
        "insert" if old.is_some() => {
            let message = format!(
                "E11000 duplicate key error collection: config.settings index: _id_ dup key: {{ _id: {id:?} }}"
            );
            return Err(Error::new(Code::DUPLICATE_KEY, message));
        }
        "insert" => Some(statement.to_document()),
        "update" if old.is_some() || statement.flag("upsert") => {
            Some(update::apply(id, old, update_of(statement)?)?)
        }
        _ => None,
    };
    if new.as_ref().is_some_and(|new| new.as_bytes().len() > MAX_SETTING_BYTES) {
        return Err(Error::new(
            Code::DOCUMENT_VALIDATION_FAILURE,
            format!("a setting has at most {MAX_SETTING_BYTES} bytes"),
        ));
    }
    Ok(Effect {
        matched: old.is_some(),
        upserted: (old.is_none() && new.is_some()).then(|| id.into()),
        change: (old != new.as_ref())
            .then(|| SettingsChange::Replace { id: id.into(), old: old.cloned(), new }.into()),
    })
}

fn on_collections(catalog: &Catalog, statement: Doc<'_>) -> Result<Effect> {
    let id = chosen_id(statement)?;
    let Some(collection) = visible(catalog).find(|collection| collection.namespace.as_str() == id) else {
        return Ok(Effect::default());
    };
    let old = describe_collection(collection);
    let new = update::apply(id, Some(&old), update_of(statement)?)?;
    if old.without(&WRITABLE_FIELDS).finish() != new.without(&WRITABLE_FIELDS).finish() {
        return Err(Error::unsupported(
            "changing any field of config.collections but noBalance and enableAutoMerge",
        ));
    }
    let (off, merge_off) =
        (new.flag("noBalance"), new.get("enableAutoMerge").is_some_and(|on| !on.is_true()));
    let changed = [
        (off != collection.balancing.off).then_some(BalancingChange::Off(off)),
        (merge_off != collection.balancing.auto_merge_off)
            .then_some(BalancingChange::AutoMergeOff(merge_off)),
    ];
    let set =
        |change| CollectionChange::SetBalancing { namespace: collection.namespace.clone(), change }.into();
    let changes: Vec<Change> = changed.into_iter().flatten().map(set).collect();
    Ok(Effect { matched: true, upserted: None, change: (!changes.is_empty()).then(|| changes.into()) })
}

fn chosen_id(statement: Doc<'_>) -> Result<&str> {
    let filter = statement.get_doc("q").filter(|filter| filter.iter().count() == 1).unwrap_or_default();
    let id = filter
        .get_str("_id")
        .or_else(|| filter.get_doc("_id").filter(|it| it.iter().count() == 1)?.get_str("$eq"));
    id.ok_or_else(|| {
        Error::unsupported("a write to the config database whose filter is not just {_id: name}")
    })
}

fn update_of(statement: Doc<'_>) -> Result<Value<'_>> {
    statement.get("u").ok_or_else(|| missing_field("update.updates", "u"))
}
