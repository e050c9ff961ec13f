//! A filter without its values, and how many shards a key would send it to.

use std::collections::BTreeMap;

use shardgate_protocol::{Builder, Doc, Document, KeyPattern, Kind, Value, doc};

const MAX_FIELDS: usize = 16;
const MAX_PATH_BYTES: usize = 128;

/// How tightly a filter holds a field, loosest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Grip {
    Range,
    List,
    Equal,
}

type Grips = BTreeMap<String, Grip>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub writes: bool,
    grips: Grips,
}

/// Statements by the shards that they would reach.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Reach {
    pub one: f64,
    /// The key narrows them to a range or a list, which may still lie on one shard.
    pub some: f64,
    pub all: f64,
}

impl Shape {
    pub fn of(filter: Doc<'_>, writes: bool) -> Shape {
        Shape { writes, grips: grips(filter) }
    }

    /// Those that it holds to one value or a list.
    pub fn pinned_fields(&self) -> impl Iterator<Item = &String> {
        self.grips.iter().filter(|(_, grip)| **grip > Grip::Range).map(|(path, _)| path)
    }

    pub fn to_document(&self) -> Document {
        let mut grips = Builder::new();
        for (path, grip) in &self.grips {
            grips.put(path, *grip as i32);
        }
        doc! { "writes" => self.writes, "grips" => grips.finish() }
    }

    pub fn from_document(document: Doc<'_>) -> Shape {
        let grip =
            |value: Value<'_>| [Grip::Range, Grip::List, Grip::Equal].get(value.as_i64()? as usize).copied();
        let grips = document.get_doc("grips").unwrap_or_default().iter();
        let grips = grips.filter_map(|element| Some((element.key().into(), grip(element.value)?))).collect();
        Shape { writes: document.flag("writes"), grips }
    }
}

impl Reach {
    pub fn of<'a>(key: &KeyPattern, shapes: impl IntoIterator<Item = (&'a Shape, &'a f64)>) -> Reach {
        let (mut reach, first) = (Reach::default(), &key.fields()[0]);
        for (shape, weight) in shapes {
            let grip = |path| shape.grips.get(path).copied();
            *match grip(&first.path) {
                _ if key.fields().iter().all(|field| grip(&field.path) == Some(Grip::Equal)) => {
                    &mut reach.one
                }
                Some(Grip::Range) if first.hashed => &mut reach.all,
                Some(_) => &mut reach.some,
                None => &mut reach.all,
            } += weight;
        }
        reach
    }

    pub fn total(self) -> f64 {
        self.one + self.some + self.all
    }

    /// As shares of one, if there was any traffic.
    pub fn shares(self) -> Option<Reach> {
        let total = self.total();
        (total > 0.0).then(|| Reach { one: self.one / total, some: self.some / total, all: self.all / total })
    }

    /// `readDistribution` or `writeDistribution`, for a `noun` of "Reads" or "Writes".
    pub fn distribution(self, noun: &str) -> Document {
        let shares = self.shares();
        doc! {
            "sampleSize" => doc! { "total" => self.total().round() as u64 },
            format!("percentageOfSingleShard{noun}") => shares.map(|it| 100.0 * it.one),
            format!("percentageOfMultiShard{noun}") => shares.map(|it| 100.0 * it.some),
            format!("percentageOfScatterGather{noun}") => shares.map(|it| 100.0 * it.all),
        }
    }
}

fn grips(filter: Doc<'_>) -> Grips {
    let mut all = Grips::new();
    let mut tighten = |path: String, grip: Grip| {
        if all.len() < MAX_FIELDS && path.len() <= MAX_PATH_BYTES {
            all.entry(path).and_modify(|held| *held = grip.max(*held)).or_insert(grip);
        }
    };
    for element in filter {
        let branches = || element.value.as_array().unwrap_or_default().docs().map(grips);
        match element.key() {
            "$and" => branches().flatten().for_each(|(path, grip)| tighten(path, grip)),
            "$or" => {
                branches().reduce(either).into_iter().flatten().for_each(|(path, grip)| tighten(path, grip))
            }
            path if !path.starts_with('$') => {
                grip(element.value).into_iter().for_each(|it| tighten(path.into(), it))
            }
            _ => {}
        }
    }
    all
}

fn either(a: Grips, b: Grips) -> Grips {
    a.into_iter()
        .filter_map(|(path, grip)| b.get(&path).map(|other| (path, grip.min(*other).min(Grip::List))))
        .collect()
}

fn grip(condition: Value<'_>) -> Option<Grip> {
    let Some(operators) =
        condition.as_doc().filter(|it| it.first().is_some_and(|it| it.name.starts_with(b"$")))
    else {
        return (condition.kind() != Kind::Regex).then_some(Grip::Equal);
    };
    let each = operators.iter().filter_map(|operator| match operator.key() {
        "$eq" => Some(Grip::Equal),
        "$in" if operator.value.as_array()?.iter().nth(1).is_none() => Some(Grip::Equal),
        "$in" => Some(Grip::List),
        "$gt" | "$gte" | "$lt" | "$lte" => Some(Grip::Range),
        _ => None,
    });
    each.max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reach(key: &Document, filter: Document) -> &'static str {
        let shape = Shape::from_document(Shape::of(filter.doc(), false).to_document().doc());
        let reach = Reach::of(&KeyPattern::parse(key.doc()).unwrap(), [(&shape, &1.0)]);
        ["one", "some", "all"][[reach.one, reach.some, reach.all].iter().position(|it| *it == 1.0).unwrap()]
    }

    #[test]
    fn a_key_narrows_the_filters_that_name_it() {
        let keys = [doc! { "a" => 1 }, doc! { "a" => "hashed" }, doc! { "a" => 1, "b" => 1 }];
        for (filter, expected) in [
            (doc! { "a" => 5 }, ["one", "one", "some"]),
            (doc! { "$and" => [doc! { "a" => 5 }, doc! { "b" => doc! { "$in" => [1] } }] }, ["one"; 3]),
            (doc! { "a" => doc! { "$gte" => 5 } }, ["some", "all", "some"]),
            (doc! { "a" => doc! { "$in" => [1, 2] } }, ["some"; 3]),
            (doc! { "$or" => [doc! { "a" => 1 }, doc! { "a" => 2, "b" => 1 }] }, ["some"; 3]),
            (doc! { "$or" => [doc! { "a" => 1 }, doc! { "b" => 1 }] }, ["all"; 3]),
            (doc! { "a" => doc! { "$ne" => 5 }, "b" => 1 }, ["all"; 3]),
        ] {
            assert_eq!(keys.each_ref().map(|key| reach(key, filter.clone())), expected, "{filter}");
        }
    }

    #[test]
    fn a_shape_keeps_no_value_and_is_bounded() {
        let mut filter = Builder::new();
        (0..100).for_each(|n| _ = filter.put(format!("f{n}"), "secret"));
        let shape = Shape::of(filter.finish().doc(), true);
        assert_eq!(shape.grips.len(), MAX_FIELDS);
        assert!(!shape.to_document().to_string().contains("secret"));
    }
}
