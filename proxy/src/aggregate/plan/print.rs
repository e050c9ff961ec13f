//! A plan's steps as stages, for `explain` and the tests.

use shardgate_protocol::{Builder, Document, doc};

use super::{Method, Plan, Step};
use crate::aggregate::query::Query;
use crate::aggregate::stage::documents;

impl Plan {
    pub fn merger_part(&self) -> Vec<Document> {
        let merge = doc! { "$mergeCursors" => doc! { "sorted" => self.order.is_some() } };
        std::iter::once(merge).chain(print(&self.steps)).collect()
    }

    /// Whether the proxy can merge without asking a `mongod`.
    pub fn merges_in_proxy(&self) -> bool {
        !self.steps.iter().any(|step| matches!(step, Step::Each { .. } | Step::Whole { .. } | Step::Facet(_)))
    }
}

fn print(steps: &[Step]) -> Vec<Document> {
    let name = |query: &Query| query.namespace.as_ref().map(|namespace| namespace.collection().to_owned());
    let each = steps.iter().flat_map(|step| match step {
        Step::Window(window) => {
            let skip = (window.skip > 0).then(|| doc! { "$skip" => window.skip });
            skip.into_iter().chain(window.limit.map(|limit| doc! { "$limit" => limit })).collect()
        }
        Step::Total => vec![doc! { "$addCounts" => doc! {} }],
        Step::Each { stages, .. } | Step::Whole { stages } => stages.clone(),
        Step::CheckTotals(_) => Vec::new(),
        Step::Join(join) => vec![doc! { if matches!(join.method, Method::Graph(_)) { "$graphLookup" } else { "$lookup" } => doc! {
            "from" => name(&join.from),
            "as" => join.output,
            "strategy" => if join.is_batched() { "batched" } else { "perDocument" },
            "unwinding" => join.unwind.as_ref().map(|_| true),
        } }],
        Step::Union(query) => {
            vec![doc! { "$unionWith" => doc! { "coll" => name(query), "pipeline" => documents(&query.stages) } }]
        }
        Step::Facet(facets) => {
            let mut printed = Builder::new();
            for (name, steps) in facets {
                printed.put(name, print(steps));
            }
            vec![doc! { "$facet" => printed.finish() }]
        }
    });
    each.collect()
}
