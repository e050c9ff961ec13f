//! What a user's privileges allow, by `mongod`'s rules for matching resources.

use std::fmt;

use shardgate_protocol::{Doc, Document, Namespace};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource<'a> {
    Cluster,
    Database(&'a str),
    Collection(&'a str, &'a str),
}

/// The `inheritedPrivileges` of `usersInfo`.
#[derive(Default)]
pub(super) struct Privileges(pub Document);

impl<'a> Resource<'a> {
    pub fn of(namespace: &'a Namespace) -> Resource<'a> {
        Resource::Collection(namespace.db(), namespace.collection())
    }

    /// Reads `db` or `db.collection`.
    pub fn named(name: &'a str) -> Resource<'a> {
        name.split_once('.')
            .map_or(Resource::Database(name), |(db, collection)| Resource::Collection(db, collection))
    }

    fn matches(self, pattern: Doc<'_>) -> bool {
        if pattern.flag("anyResource") {
            return true;
        }
        let (db, collection) = match self {
            Resource::Cluster => return pattern.flag("cluster"),
            Resource::Database(db) => (db, ""),
            Resource::Collection(db, collection) => (db, collection),
        };
        let is_normal = !collection.starts_with("system.");
        match (pattern.get_str("db"), pattern.get_str("collection")) {
            (Some(""), Some("")) => is_normal && !matches!(db, "config" | "local"),
            (Some(granted), Some("")) => is_normal && granted == db,
            (Some(granted), Some(named)) => named == collection && (granted.is_empty() || granted == db),
            _ => false,
        }
    }
}

impl Privileges {
    pub fn allow(&self, resource: Resource<'_>, action: &str) -> bool {
        self.granting(action).any(|pattern| resource.matches(pattern))
    }

    /// On the database or on any collection in it.
    pub fn allow_within(&self, db: &str, action: &str) -> bool {
        let reaches = |granted: &str| granted.is_empty() || granted == db;
        self.granting(action)
            .any(|pattern| pattern.flag("anyResource") || pattern.get_str("db").is_some_and(reaches))
    }

    pub fn allow_somewhere(&self, action: &str) -> bool {
        self.granting(action).next().is_some()
    }

    /// The resource patterns on which `action` is granted.
    fn granting(&self, action: &str) -> impl Iterator<Item = Doc<'_>> {
        let grants = move |privilege: &Doc<'_>| {
            let mut actions =
                privilege.get_array("actions").unwrap_or_default().values().filter_map(|it| it.as_str());
            actions.any(|granted| granted == action || granted == "anyAction")
        };
        self.0.doc().docs().filter(grants).filter_map(|privilege| privilege.get_doc("resource"))
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Resource::Cluster => f.write_str("the cluster"),
            Resource::Database(db) => write!(f, "database {db}"),
            Resource::Collection(db, collection) => write!(f, "{db}.{collection}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::doc;

    use super::*;

    fn allowed(pattern: Document) -> String {
        let privileges = Privileges(doc! { "0" => doc! { "resource" => pattern, "actions" => ["find"] } });
        assert!(!privileges.allow(Resource::Cluster, "insert"));
        let names = ["a", "a.c", "a.d", "a.system.js", "b.c", "config", "config.c"];
        let resources =
            names.map(|name| (name, Resource::named(name))).into_iter().chain([("*", Resource::Cluster)]);
        let allowed = resources.filter(|(_, resource)| privileges.allow(*resource, "find"));
        Vec::from_iter(allowed.map(|(name, _)| name)).join(" ")
    }

    #[test]
    fn wildcards_leave_out_system_collections_and_the_config_database() {
        let on = |db, collection| allowed(doc! { "db" => db, "collection" => collection });
        assert_eq!(on("", ""), "a a.c a.d b.c");
        assert_eq!(on("a", ""), "a a.c a.d");
        assert_eq!(on("config", ""), "config config.c");
        assert_eq!(on("", "c"), "a.c b.c config.c");
        assert_eq!(on("a", "system.js"), "a.system.js");
        assert_eq!(allowed(doc! { "cluster" => true }), "*");
        assert_eq!(allowed(doc! { "db" => "", "system_buckets" => "" }), "");
        assert_eq!(allowed(doc! { "anyResource" => true }), "a a.c a.d a.system.js b.c config config.c *");
    }
}
