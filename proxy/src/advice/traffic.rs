//! What this proxy has seen of each collection since it started: the shapes of sampled filters, and
//! every change stream and transaction. It holds no values, and its size is bounded.

use std::collections::BTreeMap;
use std::time::Instant;

use dashmap::DashMap;
use shardgate_protocol::{Doc, Document, Namespace, Result, doc};

use super::shape::Shape;
use crate::{Proxy, Request, inspect};

const MAX_NAMESPACES: usize = 1000;
const MAX_SHAPES: usize = 64;

/// A change stream on a database is kept under `db.`, and one on the cluster under `admin.`.
#[derive(Default)]
pub(crate) struct Traffic(DashMap<Namespace, (Instant, Seen)>);

#[derive(Clone, Debug, Default)]
pub(super) struct Seen {
    /// With the number of statements that each stands for.
    pub shapes: BTreeMap<Shape, f64>,
    pub change_streams: u64,
    /// Statements in transactions.
    pub transactions: u64,
}

/// What all proxies have seen. One that doesn't answer is left out.
pub(super) async fn gather(proxy: &Proxy, namespace: &Namespace) -> Seen {
    let mut all = Seen::default();
    let others = inspect::ask_other_proxies(proxy, doc! { "traffic" => namespace }).await;
    for report in others.into_values().chain([proxy.traffic.about(namespace)]) {
        all.change_streams += report.get_i64("changeStreams").unwrap_or(0) as u64;
        all.transactions += report.get_i64("transactions").unwrap_or(0) as u64;
        for shape in report.get_array("shapes").unwrap_or_default().docs() {
            all.add(Shape::from_document(shape), shape.get_f64("weight").unwrap_or(0.0));
        }
    }
    all
}

impl Traffic {
    /// Takes the filter of one sampled statement, which stands for `weight` of them.
    pub fn observe(&self, namespace: &Namespace, filter: Doc<'_>, writes: bool, weight: f64) {
        let shape = Shape::of(filter, writes);
        self.edit(namespace, |seen| seen.add(shape, weight));
    }

    /// Sees every request, so the usual one costs a few comparisons.
    pub fn note(&self, request: &Request, reply: &Document) {
        let name = request.spec.name;
        let matters = request.transaction.is_some() || matches!(name, "aggregate" | "drop" | "dropDatabase");
        if !matters || !reply.flag("ok") {
            return;
        }
        if request.transaction.is_some() {
            let listed = request.command.documents("nsInfo").unwrap_or_default();
            let listed = listed.iter().filter_map(|info| Namespace::parse(info.get_str("ns")?).ok());
            for namespace in listed.chain(request.namespace().ok()) {
                self.edit(&namespace, |seen| seen.transactions += 1);
            }
        } else if name == "aggregate" && request.is_change_stream() {
            let namespace = request.namespace().unwrap_or_else(|_| Namespace::new(&request.db, ""));
            self.edit(&namespace, |seen| seen.change_streams += 1);
        } else if name == "drop" {
            request.namespace().map(|namespace| self.0.remove(&namespace)).ok();
        } else if name == "dropDatabase" {
            self.0.retain(|namespace, _| namespace.db() != request.db);
        }
    }

    /// Answers another proxy's `{traffic: "db.collection"}`.
    pub fn report(&self, command: Doc<'_>) -> Result<Document> {
        Ok(self.about(&Namespace::parse(command.get_str("traffic").unwrap_or_default())?))
    }

    fn about(&self, namespace: &Namespace) -> Document {
        let seen =
            |namespace: &Namespace| self.0.get(namespace).map(|entry| entry.1.clone()).unwrap_or_default();
        let wider = [namespace.db(), "admin"].map(|db| seen(&Namespace::new(db, "")).change_streams);
        let seen = seen(namespace);
        let shapes = seen.shapes.iter().map(|(shape, weight)| shape.to_document().with("weight", weight));
        doc! {
            "shapes" => Vec::from_iter(shapes),
            "changeStreams" => seen.change_streams + wider.iter().sum::<u64>(),
            "transactions" => seen.transactions,
            "ok" => 1.0,
        }
    }

    fn edit(&self, namespace: &Namespace, edit: impl FnOnce(&mut Seen)) {
        if !self.0.contains_key(namespace) && self.0.len() >= MAX_NAMESPACES {
            let worth = |(used, seen): &(Instant, Seen)| (seen.change_streams + seen.transactions > 0, *used);
            let least = self.0.iter().map(|entry| (worth(entry.value()), entry.key().clone())).min();
            least.inspect(|(_, namespace)| drop(self.0.remove(namespace)));
        }
        let now = Instant::now();
        let mut entry = self.0.entry(namespace.clone()).or_insert_with(|| (now, Seen::default()));
        entry.0 = now;
        edit(&mut entry.1);
    }
}

impl Seen {
    /// A new shape takes the place of the rarest, so that the frequent ones stay.
    fn add(&mut self, shape: Shape, weight: f64) {
        if self.shapes.len() >= MAX_SHAPES && !self.shapes.contains_key(&shape) {
            let rarest = self.shapes.iter().min_by(|a, b| a.1.total_cmp(b.1)).map(|(shape, _)| shape.clone());
            self.shapes.retain(|shape, _| Some(shape) != rarest.as_ref());
        }
        *self.shapes.entry(shape).or_default() += weight;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_and_shapes_displaces_neither_a_change_stream_nor_a_frequent_shape() {
        let (traffic, watched) = (Traffic::default(), Namespace::new("db", "watched"));
        let shape = |field: &str| Shape::of(doc! { field => 1 }.doc(), false);
        traffic.edit(&watched, |seen| seen.change_streams += 1);
        traffic.edit(&watched, |seen| seen.add(shape("user"), 10.0));
        (0..200).for_each(|n| traffic.edit(&watched, |seen| seen.add(shape(&n.to_string()), 1.0)));
        (0..MAX_NAMESPACES + 50).for_each(|n| traffic.edit(&Namespace::new("db", &n.to_string()), |_| {}));

        assert_eq!(traffic.0.len(), MAX_NAMESPACES);
        let seen = traffic.0.get(&watched).unwrap().1.clone();
        assert_eq!(
            (seen.change_streams, seen.shapes.len(), seen.shapes[&shape("user")]),
            (1, MAX_SHAPES, 10.0)
        );
    }
}
