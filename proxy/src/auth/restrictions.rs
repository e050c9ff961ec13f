//! `authenticationRestrictions`. A shard sees only the proxy's address, so the proxy checks the client's.

use std::net::IpAddr;

use ipnet::IpNet;
use shardgate_protocol::{Doc, Value};

/// Whether `user`, an entry of `usersInfo`, may log in from `client` at `server`.
///
/// The user and each of their roles have a list, and every list that isn't empty needs one entry
/// whose conditions all hold.
pub(super) fn admit(user: Doc<'_>, client: IpAddr, server: IpAddr) -> bool {
    let holds = |entry: Doc<'_>| {
        entry.iter().all(|condition| match condition.key() {
            "clientSource" => contains(condition.value, client),
            "serverAddress" => contains(condition.value, server),
            _ => false,
        })
    };
    let inherited = user.get_array("inheritedAuthenticationRestrictions").unwrap_or_default();
    let mut lists = user.get("authenticationRestrictions").into_iter().chain(inherited.values());
    lists.all(|list| list.as_array().is_some_and(|list| list.is_empty() || list.docs().any(holds)))
}

fn contains(ranges: Value<'_>, address: IpAddr) -> bool {
    let has = |range: Value<'_>| {
        let text = range.as_str().unwrap_or_default();
        let range = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        range.is_ok_and(|range| range.contains(&address.to_canonical()))
    };
    ranges.as_array().map_or_else(|| has(ranges), |list| list.values().any(has))
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::{Document, doc};

    use super::*;

    fn admits(user: &Document, client: &str) -> bool {
        admit(user.doc(), client.parse().unwrap(), "10.9.9.9".parse().unwrap())
    }

    #[test]
    fn the_user_and_every_role_must_each_admit_the_client() {
        let from = |range| doc! { "clientSource" => [range] };
        let user = doc! {
            "authenticationRestrictions" => [from("10.1.0.0/16"), from("10.2.0.7")],
            "inheritedAuthenticationRestrictions" => [[from("10.1.1.0/24"), from("10.2.0.0/16")]],
        };
        assert!(admits(&user, "10.1.1.5") && admits(&user, "10.2.0.7") && admits(&user, "::ffff:10.2.0.7"));
        assert!(!admits(&user, "10.1.2.5") && !admits(&user, "10.2.0.8") && !admits(&user, "::1"));
        assert!(admits(&doc! { "authenticationRestrictions" => [0; 0] }, "::1"));
    }

    #[test]
    fn all_conditions_of_an_entry_count_and_unknown_ones_fail() {
        let only = |entry: Document| admits(&doc! { "authenticationRestrictions" => [entry] }, "10.0.0.1");
        assert!(only(doc! { "clientSource" => ["10.0.0.1"], "serverAddress" => ["10.9.0.0/16"] }));
        assert!(!only(doc! { "clientSource" => ["10.0.0.1"], "serverAddress" => ["10.8.0.0/16"] }));
        assert!(!only(doc! { "phaseOfMoon" => ["full"] }) && !only(doc! { "clientSource" => ["anywhere"] }));
    }
}
