//! An `aggregate` command, read as far as the proxy needs.

use shardgate_protocol::{Builder, Code, Document, Error, Namespace, Result, doc};

use super::output::Output;
use super::query::Query;
use super::stage::{Role, documents, parse_pipeline};
use crate::Request;
use crate::request::missing_field;

/// Options with which `mongos` talks to its shards, and that would change what a shard's half gives.
const ROUTER_OPTIONS: &[&str] = &[
    "fromMongos",
    "fromRouter",
    "needsMerge",
    "needsSortedMerge",
    "exchange",
    "runtimeConstants",
    "collectionUUID",
    "isMapReduceCommand",
    "encryptionInformation",
];

#[derive(Clone)]
pub(super) struct Pipeline {
    /// Without a last `$out` or `$merge`.
    pub query: Query,
    pub output: Option<Output>,
    /// Everything in the command but its name and its stages.
    pub options: Document,
}

impl Pipeline {
    pub fn parse(request: &Request) -> Result<Pipeline> {
        let body = &request.command.body;
        let missing = || missing_field("aggregate", "pipeline");
        let mut stages = parse_pipeline(body, body.get("pipeline").ok_or_else(missing)?)?;
        let output = stages.pop_if(|last| last.role == Role::Writes);
        for (index, stage) in stages.iter().enumerate() {
            let (code, place) = match stage.role {
                Role::Writes => (40601, "can only be the final stage in the pipeline"),
                Role::Reports if index > 0 => (40602, "is only valid as the first stage in a pipeline"),
                _ if index > 0 && stage.name() == "$changeStream" => {
                    (40602, "is only valid as the first stage")
                }
                _ => continue,
            };
            return Err(Error::new(Code(code), format!("{} {place}", stage.name())));
        }
        let namespace = (request.argument().as_i64() != Some(1)).then(|| request.namespace()).transpose()?;
        Ok(Pipeline {
            query: Query { namespace, stages },
            output: output.map(|stage| Output::parse(stage, request)).transpose()?,
            options: body.without(&["aggregate", "pipeline"]).finish(),
        })
    }

    pub fn cursor_namespace(&self, request: &Request) -> Namespace {
        self.query.namespace.clone().unwrap_or_else(|| Namespace::new(&request.db, "$cmd.aggregate"))
    }

    /// What a shard would have refused, had it been sent the command as it came.
    pub fn check_options(&self) -> Result<()> {
        let is_internal = |name: &&str| ROUTER_OPTIONS.contains(name) || name.starts_with("$_");
        if let Some(name) = self.options.iter().map(|option| option.key()).find(is_internal) {
            return Err(Error::unsupported(format!("the option '{name}' in a pipeline that spans shards")));
        }
        Ok(())
    }

    /// The options that the shards' half of this pipeline takes as they are.
    pub fn shard_options(&self) -> Document {
        self.options
            .without(&["cursor", "collation", "let", "explain", "writeConcern", "allowDiskUse"])
            .finish()
    }

    /// The reading part as a command, for `explain`.
    pub fn reading_command(&self) -> Document {
        let kept = |name: &str| matches!(name, "collation" | "let" | "hint" | "allowDiskUse");
        let mut command = command(self.query.namespace.as_ref(), &documents(&self.query.stages)).without(&[]);
        command
            .extend(self.options.iter().filter(|option| kept(option.key())))
            .put("cursor", doc! {})
            .finish()
    }
}

/// The options of another command that carry over to a pipeline which runs in its place.
pub(super) fn inherited_options(request: &Request) -> Builder {
    let is_inherited = |name: &str| matches!(name, "collation" | "let" | "allowDiskUse");
    let mut options = Builder::new();
    options.extend(request.body().iter().filter(|option| is_inherited(option.key())));
    options
}

/// The first two fields of an `aggregate` command.
pub(super) fn command(namespace: Option<&Namespace>, stages: &[Document]) -> Document {
    match namespace {
        Some(namespace) => doc! { "aggregate" => namespace.collection(), "pipeline" => stages },
        None => doc! { "aggregate" => 1, "pipeline" => stages },
    }
}
