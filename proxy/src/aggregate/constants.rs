//! Values that one server would work out once for a whole pipeline: `let`, `$$NOW` and the like.

use std::collections::{HashMap, HashSet};

use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Doc, Document, Error, Kind, Result, Value, doc};

use super::pipeline::Pipeline;
use super::rewrite::{self, literal, mentions, replacement};
use super::stage::Stage;
use crate::gate::Ticket;
use crate::{Request, cursor};

const SYSTEM_VARIABLES: [&str; 3] = ["$$NOW", "$$CLUSTER_TIME", "$$USER_ROLES"];

/// The value of each system variable that is used, under its name without the dollars.
///
/// They are written into the stages. As variables, a client's own `let` could shadow them in a view.
#[derive(Default)]
pub(super) struct Constants(Document);

impl Constants {
    /// Also returns the command's `let`, with [literal values](as_variables).
    pub async fn evaluate(
        request: &Request,
        ticket: &Ticket,
        shard: &ShardName,
        pipeline: &Pipeline,
        view_stages: &[Document],
    ) -> Result<(Constants, Document)> {
        let given = pipeline.options.get("let").filter(|given| given.kind() != Kind::Null);
        let declared = given.and_then(Value::as_doc).unwrap_or_default();
        let own = pipeline.query.stages.iter().chain(pipeline.output.iter().map(|output| &output.stage));
        let stages = own.map(|stage| &stage.document).chain(view_stages);
        let is_used = |name: &&str| stages.clone().any(|stage| mentions(stage, &[name]));
        let used: Vec<&str> = SYSTEM_VARIABLES.into_iter().filter(is_used).collect();
        let is_literal = |value: Value<'_>| value.children().is_none() && !value.text().starts_with(b"$");
        if used.is_empty()
            && given.is_none_or(|given| given.as_doc().is_some_and(|all| all.values().all(is_literal)))
        {
            return Ok((Constants::default(), as_variables(declared, declared)));
        }

        let mut wanted = Builder::new();
        let declared_names = declared.iter().map(|variable| format!("$${}", variable.key()));
        for name in used.into_iter().map(String::from).chain(declared_names) {
            wanted.put(&name[2..], &name);
        }
        let stages = [doc! { "$documents" => [wanted.finish()] }];
        let collation = pipeline.options.get("collation");
        let command = doc! { "aggregate" => 1, "pipeline" => stages, "let" => given, "collation" => collation, "cursor" => doc! {} };
        let values = cursor::batch_in(&request.run(ticket, shard, command).await?)?.pop();
        let values =
            values.ok_or_else(|| Error::internal("a shard gave no values for a pipeline's variables"))?;
        let variables = as_variables(declared, values.doc());
        let is_system = |name: &str| SYSTEM_VARIABLES.iter().any(|system| system[2..] == *name);
        Ok((
            Constants(Builder::new().extend(values.iter().filter(|value| is_system(value.key()))).finish()),
            variables,
        ))
    }

    pub fn fill(&self, stage: Stage) -> Stage {
        if self.0.is_empty() {
            return stage;
        }
        let document = rewrite::expressions(stage.document.doc(), &|expression| {
            let (name, path) = rewrite::variable(expression)?;
            let value = literal(self.0.get(&name[2..])?);
            match path {
                "" => replacement(value),
                _ => replacement(
                    doc! { "$let" => doc! { "vars" => doc! { "v" => value }, "in" => format!("$$v{path}") } },
                ),
            }
        });
        Stage { document, ..stage }
    }
}

/// The variables of `inner`, and those of `outer` that they don't shadow.
pub(super) fn shadowed(outer: Doc<'_>, inner: Doc<'_>) -> Document {
    let names: HashSet<_> = inner.iter().map(|variable| variable.name).collect();
    Builder::new().extend(outer.iter().filter(|outer| !names.contains(outer.name))).extend(inner).finish()
}

/// A `let` that gives each of the `declared` variables its value, or none.
pub(super) fn as_variables(declared: Doc<'_>, values: Doc<'_>) -> Document {
    let values: HashMap<_, _> = values.iter().map(|given| (given.key(), given.value)).collect();
    let mut variables = Builder::new();
    for name in declared.iter().map(|variable| variable.key()) {
        match values.get(name) {
            Some(value) => variables.put(name, literal(*value)),
            None => variables.put(name, "$$REMOVE"),
        };
    }
    variables.finish()
}
