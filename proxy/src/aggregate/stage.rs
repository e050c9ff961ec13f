//! What each pipeline stage is, as far as splitting a pipeline goes.

use shardgate_protocol::{Code, Doc, Document, Error, Kind, Result, Value, doc};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Gives one document for each that it is given.
    Reshapes,
    /// Gives any number of documents for each, looking at no other.
    Filters,
    /// Adds to each document from another collection.
    Joins,
    /// Depends on the whole input, or on its order.
    Gathers,
    /// Describes a collection instead of reading it.
    Describes,
    /// Makes documents from no collection.
    Generates,
    /// Reports on the servers, or on whoever runs it.
    Reports,
    Writes,
    /// Needs everything that the pipeline touches on one server.
    Local,
}

impl Role {
    pub fn is_per_document(self) -> bool {
        matches!(self, Role::Reshapes | Role::Filters | Role::Joins)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Stage {
    pub role: Role,
    pub document: Document,
}

impl Stage {
    pub fn parse(document: Document) -> Result<Stage> {
        let mut names = document.iter().map(|element| element.key());
        let (Some(name), None) = (names.next(), names.next()) else {
            let message = "A pipeline stage specification object must contain exactly one field.";
            return Err(Error::new(Code(40323), message));
        };
        Ok(Stage { role: role_of(name)?, document })
    }

    pub fn matching(filter: Doc<'_>) -> Stage {
        Stage { role: Role::Filters, document: doc! { "$match" => filter } }
    }

    pub fn name(&self) -> &str {
        self.document.iter().next().map_or("", |element| element.key())
    }

    pub fn argument(&self) -> Value<'_> {
        self.document.iter().next().map_or(Value::NULL, |element| element.value)
    }

    /// The argument, or an empty document if it is anything else.
    pub fn options(&self) -> Doc<'_> {
        self.argument().as_doc().unwrap_or_default()
    }

    /// The argument, if this is a `name` stage and it is a document.
    pub fn spec(&self, name: &str) -> Option<Doc<'_>> {
        self.document.get_doc(name)
    }

    /// The same stage with another argument.
    pub fn with_argument(&self, argument: Doc<'_>) -> Stage {
        Stage { role: self.role, document: doc! { self.name() => argument } }
    }

    /// A valid `$skip` or `$limit`.
    pub fn window(&self) -> Option<Window> {
        let count = usize::try_from(self.argument().as_i64()?).ok()?;
        match self.name() {
            "$skip" => Some(Window { skip: count, limit: None }),
            "$limit" if count > 0 => Some(Window { skip: 0, limit: Some(count) }),
            _ => None,
        }
    }
}

/// Skips some documents, then keeps at most some.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Window {
    pub skip: usize,
    pub limit: Option<usize>,
}

impl Window {
    /// The skips and limits that `stages` begins with, as one, and the stages after them.
    pub fn leading(stages: &[Stage]) -> (Window, &[Stage]) {
        let windows = stages.iter().map_while(Stage::window);
        (windows.clone().fold(Window::default(), Window::then), &stages[windows.count()..])
    }

    pub fn then(self, next: Window) -> Window {
        let left = self.limit.map(|limit| limit.saturating_sub(next.skip));
        Window { skip: self.skip.saturating_add(next.skip), limit: left.into_iter().chain(next.limit).min() }
    }

    pub fn is_everything(self) -> bool {
        self == Window::default()
    }

    /// How many documents of its input it can look at.
    pub fn reach(self) -> Option<usize> {
        self.limit.map(|limit| limit.saturating_add(self.skip).max(1))
    }
}

pub(super) fn parse_all<'a>(stages: impl IntoIterator<Item = &'a Document>) -> Result<Vec<Stage>> {
    stages.into_iter().cloned().map(Stage::parse).collect()
}

/// Reads a pipeline that lies inside `owner`.
pub(super) fn parse_pipeline(owner: &Document, pipeline: Value<'_>) -> Result<Vec<Stage>> {
    let mismatch = |message| Error::new(Code::TYPE_MISMATCH, message);
    let stages =
        pipeline.as_array().ok_or_else(|| mismatch("'pipeline' option must be specified as an array"))?;
    if stages.values().any(|stage| stage.kind() != Kind::Document) {
        return Err(mismatch("Each element of the 'pipeline' array must be an object"));
    }
    // `mongod`'s limit, which also bounds the work of planning.
    const MAX_STAGES: usize = 1000;
    if stages.values().nth(MAX_STAGES).is_some() {
        return Err(Error::new(
            Code(7749501),
            format!("Pipeline length must be no longer than {MAX_STAGES} stages"),
        ));
    }
    stages.docs().map(|stage| Stage::parse(owner.share(stage))).collect()
}

pub(super) fn documents(stages: &[Stage]) -> Vec<Document> {
    stages.iter().map(|stage| stage.document.clone()).collect()
}

/// A stage that isn't listed here is refused, since it might name a collection that no barrier knows of.
fn role_of(name: &str) -> Result<Role> {
    Ok(match name {
        "$project" | "$addFields" | "$set" | "$unset" | "$replaceRoot" | "$replaceWith" => Role::Reshapes,
        "$match" | "$unwind" | "$redact" | "$geoNear" => Role::Filters,
        "$lookup" | "$graphLookup" => Role::Joins,
        "$sort" | "$skip" | "$limit" | "$sample" | "$group" | "$count" | "$sortByCount" | "$bucket"
        | "$bucketAuto" | "$facet" | "$setWindowFields" | "$densify" | "$fill" | "$unionWith" => {
            Role::Gathers
        }
        "$collStats" | "$indexStats" | "$planCacheStats" => Role::Describes,
        "$documents" => Role::Generates,
        "$currentOp" | "$listLocalSessions" | "$listSessions" | "$shardedDataDistribution" => Role::Reports,
        "$out" | "$merge" => Role::Writes,
        "$changeStream"
        | "$changeStreamSplitLargeEvent"
        | "$search"
        | "$searchMeta"
        | "$vectorSearch"
        | "$listSearchIndexes"
        | "$score"
        | "$_internalInhibitOptimization" => Role::Local,
        "$listCatalog"
        | "$listClusterCatalog"
        | "$listSampledQueries"
        | "$querySettings"
        | "$queryStats"
        | "$rankFusion"
        | "$scoreFusion"
        | "$mergeCursors" => {
            return Err(Error::unsupported(format!("the {name} stage")));
        }
        _ if name.starts_with("$_") => return Err(Error::unsupported(format!("the internal stage {name}"))),
        _ => return Err(Error::new(Code(40324), format!("Unrecognized pipeline stage name: '{name}'"))),
    })
}
