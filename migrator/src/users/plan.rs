//! Which users and roles a shard should end up with. No I/O.
//!
//! A user that only some shards have, such as the account that one was added with, is that shard's
//! own affair: it is neither copied nor removed unless a command names it.

use shardgate_protocol::{Doc, Document};

use super::stored::{Accounts, Entries};

/// What a user or role command names.
pub(super) struct Subject {
    roles: bool,
    db: String,
    /// `None` for all in the database.
    name: Option<String>,
}

impl Subject {
    pub fn of(order: Doc<'_>) -> Subject {
        let command = order.get_str("command").unwrap_or_default();
        Subject {
            roles: !command.ends_with("User") && command != "dropAllUsersFromDatabase",
            db: order.get_str("$db").unwrap_or_default().into(),
            name: order.get_str("name").map(String::from),
        }
    }

    pub fn is_about_roles(&self) -> bool {
        self.roles
    }

    pub fn covers_user(&self, db: &str, name: &str) -> bool {
        !self.roles && self.names(db, name)
    }

    pub fn covers_role(&self, db: &str, name: &str) -> bool {
        self.roles && self.names(db, name)
    }

    fn names(&self, db: &str, name: &str) -> bool {
        self.db == db && self.name.as_ref().is_none_or(|named| named == name)
    }
}

/// What a shard that holds `present` should hold, now that a command has left `source` on another.
/// `own` is Shardgate's account on it.
pub(super) fn after_command(
    source: &Accounts,
    present: &Accounts,
    subject: &Subject,
    own: Option<&str>,
) -> Accounts {
    let user_named = |id: &str| {
        Some(id) != own && id.split_once('.').is_some_and(|(db, name)| subject.covers_user(db, name))
    };
    let role_named = |id: &str| id.split_once('.').is_some_and(|(db, name)| subject.covers_role(db, name));
    Accounts {
        users: follow(&source.users, &present.users, user_named),
        roles: follow(&source.roles, &present.roles, role_named),
    }
}

/// Entries that both sides have follow the source too, since dropping a role edits all who hold it.
fn follow(source: &Entries, present: &Entries, is_named: impl Fn(&str) -> bool) -> Entries {
    let mut next = present.clone();
    next.retain(|id, _| !is_named(id));
    let shared = |id: &String, entry| present.get(id).is_some_and(|here| is_same(here, entry));
    let taken = source.iter().filter(|(id, entry)| is_named(id) || shared(id, entry));
    next.extend(taken.map(|(id, entry)| (id.clone(), entry.clone())));
    next
}

/// The cluster's users and roles: those that every shard has.
pub(super) fn common(shards: &[Accounts]) -> Accounts {
    let keep = |part: fn(&Accounts) -> &Entries| {
        let mut entries = shards.first().map(part).cloned().unwrap_or_default();
        entries.retain(|id, entry| {
            shards.iter().all(|shard| part(shard).get(id).is_some_and(|it| is_same(it, entry)))
        });
        entries
    };
    Accounts { users: keep(|shard| &shard.users), roles: keep(|shard| &shard.roles) }
}

/// Two users of one name that were created separately have different ids. Roles have none.
fn is_same(this: &Document, that: &Document) -> bool {
    this.get("userId") == that.get("userId")
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::doc;

    use super::*;

    /// Each is `(db.name, userId, revision)`.
    fn users(all: &[(&str, i32, i32)]) -> Accounts {
        let entry = |&(id, user_id, revision): &(&str, i32, i32)| {
            (id.into(), doc! { "userId" => user_id, "v" => revision })
        };
        Accounts { users: all.iter().map(entry).collect(), roles: Entries::new() }
    }

    fn after(command: &str, name: Option<&str>, source: &Accounts, present: &Accounts) -> Entries {
        let subject = Subject::of(doc! { "command" => command, "name" => name, "$db" => "app" }.doc());
        after_command(source, present, &subject, Some("app.own")).users
    }

    #[test]
    fn a_command_carries_over_what_it_names_and_leaves_local_users_alone() {
        let source = users(&[("app.ann", 1, 0), ("app.here", 2, 0), ("app.twin", 3, 0)]);
        let present = users(&[("app.there", 4, 0), ("app.twin", 5, 0)]);
        let expected = users(&[("app.ann", 1, 0), ("app.there", 4, 0), ("app.twin", 5, 0)]);
        assert_eq!(after("createUser", Some("ann"), &source, &present), expected.users);
    }

    #[test]
    fn dropping_all_users_spares_other_databases_and_the_own_account() {
        let present = users(&[("app.ann", 1, 0), ("app.own", 2, 0), ("apple.bob", 3, 0)]);
        let expected = users(&[("app.own", 2, 0), ("apple.bob", 3, 0)]);
        assert_eq!(after("dropAllUsersFromDatabase", None, &users(&[]), &present), expected.users);
    }

    #[test]
    fn dropping_a_role_updates_its_holders_and_drops_no_user_of_its_name() {
        let present = users(&[("app.ann", 1, 0), ("app.clerk", 2, 0)]);
        let expected = users(&[("app.ann", 1, 1), ("app.clerk", 2, 0)]);
        assert_eq!(after("dropRole", Some("clerk"), &users(&[("app.ann", 1, 1)]), &present), expected.users);
    }

    #[test]
    fn the_clusters_users_are_on_every_shard() {
        let shards = [
            users(&[("a.all", 1, 0), ("a.one", 2, 0), ("a.twin", 3, 0)]),
            users(&[("a.all", 1, 0), ("a.twin", 4, 0)]),
        ];
        assert_eq!(common(&shards).users, users(&[("a.all", 1, 0)]).users);
    }
}
