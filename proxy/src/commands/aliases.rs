//! The all-lower-case names that `mongos` accepts for some cluster commands.
//!
//! The command itself is respelled, not just looked up under another name: handlers read their argument
//! by the `Spec`'s name, and the migrator dispatches on the first field of what is handed to it.

use shardgate_protocol::{Builder, Command};

const ALIASED: [&str; 8] = [
    "addShard",
    "enableSharding",
    "flushRouterConfig",
    "listShards",
    "moveChunk",
    "movePrimary",
    "removeShard",
    "shardCollection",
];

/// `command` under its usual name.
pub(crate) fn respell(command: Command) -> Command {
    let Some(name) = usual_name(command.name()) else { return command };
    let argument = command.body.doc().first().map(|first| first.value);
    let body = Builder::new().put(name, argument).extend(command.body.iter().skip(1)).finish();
    Command { body, ..command }
}

fn usual_name(given: &str) -> Option<&'static str> {
    let name = ALIASED.into_iter().find(|name| name.eq_ignore_ascii_case(given))?;
    (!given.bytes().any(|byte| byte.is_ascii_uppercase())).then_some(name)
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::doc;

    use super::*;

    #[test]
    fn only_the_first_field_is_respelled() {
        for name in ALIASED {
            assert!(crate::commands::find(name).is_ok(), "{name}");
            let given = doc! { name.to_lowercase() => "a", "addshard" => 1 };
            assert_eq!(respell(given.into()).body, doc! { name => "a", "addshard" => 1 });
        }
    }
}
