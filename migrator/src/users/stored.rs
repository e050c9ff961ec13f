//! A shard's users and roles, as the documents that `mongod` stores.

use std::collections::BTreeMap;

use shardgate_backend::records::durable;
use shardgate_backend::{Cursor, Server, Shard};
use shardgate_protocol::{Code, Command, Document, Error, INTERNAL_DB, Result, doc};

/// Holds the roles that are being merged in.
const STAGED_ROLES: &str = "stagedRoles";
/// User documents may be large, and a message may not.
const BATCH: usize = 100;

/// By `_id`, which is `db.name`.
pub(super) type Entries = BTreeMap<String, Document>;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Accounts {
    pub users: Entries,
    pub roles: Entries,
}

impl Accounts {
    /// Returns nothing that an election could still roll back.
    pub async fn read(shard: &Shard) -> Result<Accounts> {
        let primary = shard.primary().await?;
        let read = async |collection| -> Result<Entries> {
            let find =
                doc! { "find" => collection, "readConcern" => doc! { "level" => "local" }, "$db" => "admin" };
            let entries = Cursor::open(primary.clone(), find).await?.collect().await?;
            Ok(entries.into_iter().filter_map(|entry| Some((entry.get_str("_id")?.into(), entry))).collect())
        };
        let accounts = Accounts { users: read("system.users").await?, roles: read("system.roles").await? };
        // A write that changes nothing still waits for all that came before it.
        write(&primary, delete(INTERNAL_DB, STAGED_ROLES, doc! {})).await?;
        Ok(accounts)
    }

    /// Turns these, which `shard` holds, into `wanted`.
    pub async fn replace(&self, shard: &Shard, wanted: &Accounts) -> Result<()> {
        let primary = shard.primary().await?;
        if self.roles != wanted.roles {
            replace_roles(&primary, &wanted.roles).await?;
            // The merge only logs what it fails to write.
            if Accounts::read(shard).await?.roles != wanted.roles {
                return Err(Error::new(
                    Code::OPERATION_FAILED,
                    "the server did not take the roles; see its log",
                ));
            }
        }
        let gone: Vec<_> = self.users.keys().filter(|id| !wanted.users.contains_key(*id)).collect();
        if !gone.is_empty() {
            write(&primary, delete("admin", "system.users", doc! { "_id" => doc! { "$in" => gone } }))
                .await?;
        }
        let own = own_account(shard).await?;
        let changed = wanted.users.iter().filter(|(id, user)| self.users.get(*id) != Some(user));
        // Replacing Shardgate's own account logs it out.
        let (last, first): (Vec<_>, Vec<_>) = changed.partition(|(id, _)| Some(*id) == own.as_ref());
        for batch in first.chunks(BATCH).chain(last.chunks(1)) {
            let upsert = |(id, user): &(&String, &Document)| doc! { "q" => doc! { "_id" => id }, "u" => user, "upsert" => true };
            let command = Command::from(doc! { "update" => "system.users", "$db" => "admin" });
            write(&primary, command.with_sequence("updates", batch.iter().map(upsert).collect())).await?;
        }
        Ok(())
    }
}

/// The `_id` of Shardgate's own account on `shard`, if it has one.
pub(crate) async fn own_account(shard: &Shard) -> Result<Option<String>> {
    Ok(shard.account().await?.map(|(db, user)| format!("{db}.{user}")))
}

/// Nobody may write to `admin.system.roles`, but a merge from another collection does.
async fn replace_roles(primary: &Server, roles: &Entries) -> Result<()> {
    write(primary, delete(INTERNAL_DB, STAGED_ROLES, doc! {})).await?;
    for batch in Vec::from_iter(roles.values().cloned()).chunks(BATCH) {
        let insert = Command::from(doc! { "insert" => STAGED_ROLES, "$db" => INTERNAL_DB });
        write(primary, insert.with_sequence("documents", batch.to_vec())).await?;
    }
    let merge = doc! {
        "_mergeAuthzCollections" => 1,
        "tempRolesCollection" => format!("{INTERNAL_DB}.{STAGED_ROLES}"),
        "db" => "",
        "drop" => true,
        "$db" => "admin",
    };
    write(primary, merge.into()).await
}

fn delete(db: &str, collection: &str, filter: Document) -> Command {
    doc! { "delete" => collection, "deletes" => [doc! { "q" => filter, "limit" => 0 }], "$db" => db }.into()
}

async fn write(primary: &Server, mut command: Command) -> Result<()> {
    command.body = command.body.with("writeConcern", durable());
    let reply = primary.run(command).await?;
    // A write error may quote the document, and so a user's keys.
    Error::check_write(reply.doc()).map_err(|error| {
        Error::new(error.code, format!("writing users or roles failed with code {}", error.code.0))
    })
}
