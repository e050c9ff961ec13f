//! Compares results byte for byte, but for what one `mongod` leaves open.
//!
//! An array in a field named `bag…` has no order. A number in a field named `about…` may be rounded differently.
//! A field with a one-letter name has no place: one that is removed and set again may keep its old one.

use shardgate_protocol::{Array, Builder, Doc, Document, Kind, doc};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Exact,
    Any,
}

pub fn difference(ours: &[Document], theirs: &[Document], order: Order) -> Option<String> {
    let [ours, theirs] = [ours, theirs].map(|documents| {
        let mut all: Vec<Document> = documents.iter().map(|document| canonical(document.doc())).collect();
        if order == Order::Any {
            all.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
        }
        all
    });
    let at = (0..ours.len().max(theirs.len())).find(|&at| ours.get(at) != theirs.get(at))?;
    let show = |all: &[Document], other: &[Document]| {
        let odd = all.iter().find(|document| !other.contains(document)).or(all.get(at));
        let shown = odd.map(|odd| format!("{:?}", odd.to_bson().expect("valid BSON")));
        format!("{} documents, with {:.1500}", all.len(), shown.unwrap_or_default())
    };
    Some(format!(
        "first difference at {at}\nproxy:  {}\nmongod: {}",
        show(&ours, &theirs),
        show(&theirs, &ours)
    ))
}

fn canonical(document: Doc<'_>) -> Document {
    let mut out = Builder::new();
    let mut elements: Vec<_> = document.iter().collect();
    elements.sort_by_key(|element| (element.name.len() == 1).then_some(element.name));
    for element in elements {
        let (name, value) = (element.key(), element.value);
        match (value.kind(), value.children()) {
            // Seven digits of a value that is off in its sixteenth. The factor keeps round numbers off the edges.
            (Kind::Double, _) if name.starts_with("about") => {
                out.put(name, value.as_f64().map(|x| format!("{:.6e}", (x + 1.0) * std::f64::consts::PI)))
            }
            (Kind::Array, Some(items)) => {
                let mut items: Vec<Document> =
                    items.values().map(|item| canonical(doc! { "" => item }.doc())).collect();
                if name.starts_with("bag") {
                    items.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
                }
                out.put(element.name, items.iter().map(|item| item.get("")).collect::<Array>())
            }
            (_, Some(fields)) => out.put(element.name, canonical(fields)),
            _ => out.copy(element),
        };
    }
    out.finish()
}
