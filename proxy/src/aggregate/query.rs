//! A pipeline on a namespace, and the others that it reads.

use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Code, Doc, Document, Error, Namespace, Result, Value};

use super::stage::{Role, Stage, parse_all, parse_pipeline};
use crate::target;

/// `mongod`'s limit on views of views, and on pipelines inside pipelines.
const MAX_NESTING: usize = 20;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Query {
    /// Absent if the first stage makes its own documents.
    pub namespace: Option<Namespace>,
    pub stages: Vec<Stage>,
}

impl Query {
    /// The pipelines inside a stage. Those of a `$facet` have no namespace.
    pub fn inside(stage: &Stage, db: &str) -> Result<Vec<Query>> {
        let name = stage.name();
        let nested = |from: Option<Value<'_>>, pipeline: Option<Value<'_>>| {
            let from = from.map(|from| {
                let other_database =
                    || Error::unsupported(format!("{name} from anything but a collection's name"));
                Namespace::checked(db, from.as_str().ok_or_else(other_database)?)
            });
            let stages = pipeline.map(|pipeline| parse_pipeline(&stage.document, pipeline));
            Ok(Query { namespace: from.transpose()?, stages: stages.transpose()?.unwrap_or_default() })
        };
        let field = match name {
            "$lookup" | "$graphLookup" => "from",
            "$unionWith" => "coll",
            "$facet" => {
                let facets = stage.options().values();
                let is_pipeline = |facet: &Value<'_>| facet.as_array().is_some();
                return facets.filter(is_pipeline).map(|facet| nested(None, Some(facet))).collect();
            }
            _ => return Ok(Vec::new()),
        };
        match stage.argument().as_doc() {
            Some(spec) if spec.has("db") => Err(Error::unsupported(format!("{name} from another database"))),
            Some(spec) => {
                refuse_repeats(spec, name)?;
                Ok(vec![nested(spec.get(field), spec.get("pipeline"))?])
            }
            None if name == "$unionWith" => Ok(vec![nested(Some(stage.argument()), None)?]),
            None => Ok(Vec::new()),
        }
    }

    /// The same query on the collection beneath its view. `adapt` is applied to the view's stages.
    pub fn resolved(mut self, catalog: &Catalog, adapt: impl Fn(Stage) -> Stage) -> Result<Query> {
        if self.stages.first().is_some_and(|first| first.role == Role::Describes) {
            return Ok(self);
        }
        for _ in 0..=MAX_NESTING {
            let Some(view) = self.namespace.as_ref().and_then(|name| catalog.views.get(name)) else {
                return Ok(self);
            };
            self.stages.splice(..0, parse_all(&view.pipeline)?.into_iter().map(&adapt));
            self.namespace = Some(view.source.clone());
        }
        Err(Error::new(Code::VIEW_DEPTH_LIMIT_EXCEEDED, "View depth too deep or view cycle detected"))
    }
}

/// `mongod` reads the last of two fields with one name, where the proxy reads the first.
pub(super) fn refuse_repeats(spec: Doc<'_>, what: &str) -> Result<()> {
    let mut names: Vec<_> = spec.iter().map(|element| element.name).collect();
    names.sort_unstable();
    if names.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(Error::new(Code::FAILED_TO_PARSE, format!("{what} has two fields of one name")));
    }
    Ok(())
}

/// Every namespace that some stages read, through views and at any depth.
#[derive(Debug, Default)]
pub(super) struct Reads {
    pub namespaces: Vec<Namespace>,
    /// The stages of the views among them.
    pub view_stages: Vec<Document>,
    pub has_views: bool,
    pub has_collated_views: bool,
    /// A stage describes its collection, so it must be told which shard it runs on.
    pub describes: bool,
}

impl Reads {
    pub fn of_stages(catalog: &Catalog, db: &str, stages: &[Stage]) -> Result<Reads> {
        let mut reads = Reads::default();
        reads.add_stages(catalog, db, stages, 0)?;
        Ok(reads)
    }

    pub fn add(&mut self, catalog: &Catalog, namespace: &Namespace, depth: usize) -> Result<()> {
        if self.namespaces.contains(namespace) {
            return Ok(());
        }
        self.namespaces.push(namespace.clone());
        let Some(view) = catalog.views.get(namespace) else { return Ok(()) };
        self.has_views = true;
        self.has_collated_views |= view.collation.is_some();
        self.view_stages.extend(view.pipeline.iter().cloned());
        self.add_stages(catalog, namespace.db(), &parse_all(&view.pipeline)?, depth + 1)?;
        self.add(catalog, &view.source, depth + 1)
    }

    fn add_stages(&mut self, catalog: &Catalog, db: &str, stages: &[Stage], depth: usize) -> Result<()> {
        // Views and sub-pipelines each get `mongod`'s allowance.
        if depth > 2 * MAX_NESTING {
            return Err(too_deep());
        }
        for stage in stages {
            if depth > 0 && matches!(stage.role, Role::Writes | Role::Reports) {
                let message = format!("{} is not allowed within a view or another stage", stage.name());
                return Err(Error::new(Code(51047), message));
            }
            self.describes |= stage.role == Role::Describes;
            for query in Query::inside(stage, db)? {
                if let Some(namespace) = &query.namespace {
                    self.add(catalog, namespace, depth)?;
                }
                self.add_stages(catalog, db, &query.stages, depth + 1)?;
            }
        }
        Ok(())
    }

    /// The one shard that has all of these, with nothing hidden.
    pub fn home<'a>(&self, catalog: &'a Catalog) -> Option<&'a ShardName> {
        let mut homes = self.namespaces.iter().map(|namespace| home(catalog, namespace));
        let first = homes.next()??;
        (!self.describes && homes.all(|home| home == Some(first))).then_some(first)
    }
}

/// The shard that has all of a collection and nothing else under its name.
pub(super) fn home<'a>(catalog: &'a Catalog, namespace: &Namespace) -> Option<&'a ShardName> {
    let Some(collection) = catalog.collections.get(namespace) else {
        return target::primary(catalog, namespace.db()).ok().filter(|_| namespace.db() != "config");
    };
    let mut owners = collection.chunks.owners();
    let (owner, _) = owners.next()?;
    (owners.len() == 0 && collection.hidden.iter().all(|hidden| hidden.shard != *owner)).then_some(owner)
}

fn too_deep() -> Error {
    Error::new(Code(232), format!("Maximum number of nested sub-pipelines exceeded. Limit is {MAX_NESTING}"))
}
