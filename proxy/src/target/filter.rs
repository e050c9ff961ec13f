//! The keys that a query filter can match. Whatever isn't understood narrows nothing, so the set
//! may be too large but is never too small.

use shardgate_protocol::{Doc, Interval, KeyField, KeyPattern, KeySet, Kind, Value, hash, order};

/// Past this many combinations, a compound key's later fields stop narrowing.
const MAX_COMBINATIONS: usize = 4096;
/// An `$or` branch inherits the conditions around it only if copying them is cheap.
const MAX_INHERITED: usize = 16;

pub(super) fn keys(pattern: &KeyPattern, filter: Doc<'_>, collated: bool) -> KeySet {
    Conditions { fields: pattern.fields(), values: vec![None; pattern.fields().len()], collated }.keys(filter)
}

/// The keys whose first field can equal `value`.
pub(super) fn starting_with(pattern: &KeyPattern, value: Value<'_>, collated: bool) -> KeySet {
    let conditions = Conditions { fields: pattern.fields(), values: Vec::new(), collated };
    conditions.matching(0, value).map_or_else(KeySet::all, KeySet::from_iter)
}

/// What each key field may be, as sets of single encoded values; `None` is anything.
struct Conditions<'a> {
    fields: &'a [KeyField],
    values: Vec<Option<KeySet>>,
    collated: bool,
}

impl Conditions<'_> {
    fn keys(mut self, filter: Doc<'_>) -> KeySet {
        let mut alternatives = Vec::new();
        self.read(filter, &mut alternatives);
        alternatives.into_iter().fold(self.product(), |keys, branches| {
            let each = branches.docs().flat_map(|branch| self.inherited().keys(branch).into_intervals());
            keys.intersection(&each.collect())
        })
    }

    fn inherited(&self) -> Self {
        let cheap = |set: &&KeySet| set.intervals().len() <= MAX_INHERITED;
        Conditions {
            values: self.values.iter().map(|set| set.as_ref().filter(cheap).cloned()).collect(),
            ..*self
        }
    }

    fn read<'f>(&mut self, filter: Doc<'f>, alternatives: &mut Vec<Doc<'f>>) {
        for element in filter {
            match (element.key(), element.value.as_array()) {
                ("$and", Some(all)) => all.docs().for_each(|part| self.read(part, alternatives)),
                ("$or", Some(branches)) => alternatives.push(branches),
                ("$expr", _) => self.read_expression(element.value),
                _ => self.read_field(element.name, element.value),
            }
        }
    }

    fn read_field(&mut self, path: &[u8], condition: Value<'_>) {
        let Some(index) = self.fields.iter().position(|field| field.path.as_bytes() == path) else { return };
        let Some(operators) = operators(condition) else {
            return self.narrow(index, self.matching(index, condition));
        };
        for operator in operators {
            let allowed = match operator.key() {
                "$eq" => self.equal(index, operator.value),
                "$in" => operator.value.as_array().and_then(|items| {
                    let each: Option<Vec<_>> =
                        items.values().map(|item| self.matching(index, item)).collect();
                    Some(each?.concat())
                }),
                name @ ("$gt" | "$gte" | "$lt" | "$lte") => self.compared(index, name, operator.value),
                _ => None,
            };
            self.narrow(index, allowed);
        }
    }

    fn read_expression(&mut self, expression: Value<'_>) {
        let Some(operator) = expression.as_doc().and_then(Doc::first) else { return };
        let operands: Vec<_> = operator.value.as_array().unwrap_or_default().values().collect();
        match (operator.key(), &operands[..]) {
            ("$and", all) => all.iter().for_each(|part| self.read_expression(*part)),
            ("$eq", &[a, b]) => {
                for (field, other) in [(a, b), (b, a)] {
                    let path = field.as_str().and_then(|field| field.strip_prefix('$'));
                    let index = self.fields.iter().position(|field| Some(&field.path[..]) == path);
                    if let (Some(index), Some(value)) = (index, constant(other)) {
                        self.narrow(index, self.equal(index, value));
                    }
                }
            }
            _ => {}
        }
    }

    fn narrow(&mut self, index: usize, allowed: Option<Vec<Interval>>) {
        let Some(allowed) = allowed else { return };
        let allowed = KeySet::from_iter(allowed);
        let earlier = self.values[index].take();
        self.values[index] = Some(earlier.map(|earlier| earlier.intersection(&allowed)).unwrap_or(allowed));
    }

    /// A bare value, or an item of `$in`, where a regular expression is a pattern.
    fn matching(&self, index: usize, value: Value<'_>) -> Option<Vec<Interval>> {
        (value.kind() != Kind::Regex).then(|| self.equal(index, value))?
    }

    fn equal(&self, index: usize, value: Value<'_>) -> Option<Vec<Interval>> {
        let field = &self.fields[index];
        let point = |value| {
            let mut encoded = Vec::with_capacity(32);
            field.encode(value, &mut encoded);
            Interval::prefixed(encoded)
        };
        match value.kind() {
            Kind::Array => None,
            // Before 8.0, null matches undefined too.
            Kind::Null | Kind::Undefined => Some(vec![point(Value::NULL), point(Value::UNDEFINED)]),
            _ if self.collated && contains(value, is_text) => (!field.hashed).then(|| vec![bracket(value)]),
            _ if field.hashed && contains(value, hashes_two_ways) => {
                let number = value.as_f64()?;
                // A double is truncated and a decimal rounded; at 2^63 one wraps and the other saturates.
                let edge = (number.abs() >= i64::MAX as f64).then_some(i64::MIN);
                let equals = [number as i64, number.round_ties_even() as i64].into_iter().chain(edge);
                let hashes = equals.map(|whole| {
                    let mut encoded = Vec::new();
                    order::encode_i64(hash::hash_i64(whole), &mut encoded);
                    Interval::prefixed(encoded)
                });
                Some(hashes.chain([point(value)]).collect())
            }
            _ => Some(vec![point(value)]),
        }
    }

    /// A comparison matches only values of its operand's type.
    fn compared(&self, index: usize, operator: &str, value: Value<'_>) -> Option<Vec<Interval>> {
        let crosses_types = matches!(value.kind(), Kind::MinKey | Kind::MaxKey | Kind::Array);
        if self.fields[index].hashed || crosses_types {
            return None;
        }
        if matches!(value.kind(), Kind::Null | Kind::Undefined) {
            return self.equal(index, value);
        }
        let (all, at) = (bracket(value), Interval::prefixed(order::encoded(value)));
        Some(vec![match operator {
            _ if self.collated && contains(value, is_text) => all,
            "$gt" => Interval { low: at.high, high: all.high },
            "$gte" => Interval { low: at.low, high: all.high },
            "$lt" => Interval { low: all.low, high: at.low },
            _ => Interval { low: all.low, high: at.high },
        }])
    }

    /// Whole keys: each field narrows for as long as those before it are single values.
    fn product(&self) -> KeySet {
        let mut prefixes = vec![Vec::new()];
        let mut open = self.values.len();
        for set in self.values.iter().map_while(Option::as_ref).map(KeySet::intervals) {
            if prefixes.len() > 1 && prefixes.len() * set.len() > MAX_COMBINATIONS {
                break;
            }
            let pairs = prefixes
                .iter()
                .flat_map(|prefix: &Vec<u8>| set.iter().map(move |values| (&prefix[..], values)));
            if !set.iter().all(Interval::is_prefix) {
                let joined = |(prefix, values): (&[u8], &Interval)| Interval {
                    low: [prefix, &values.low].concat(),
                    high: [prefix, &values.high].concat(),
                };
                return pairs.map(joined).collect();
            }
            prefixes = pairs.map(|(prefix, value)| [prefix, &value.low].concat()).collect();
            open -= 1;
        }
        if open == self.values.len() {
            return KeySet::all();
        }
        let from_least = |prefix| {
            // Chunks often start at `{a: x, b: MinKey}`; a bare `x` would reach into the one before.
            let mut keys = Interval::prefixed(prefix);
            keys.low.extend(std::iter::repeat_n(order::tag(Kind::MinKey), open));
            keys
        };
        prefixes.into_iter().map(from_least).collect()
    }
}

/// The condition as operators, unless it is a value to compare with (as a DBRef is).
fn operators(condition: Value<'_>) -> Option<Doc<'_>> {
    let first = condition.as_doc()?.first()?;
    (first.name.starts_with(b"$") && !matches!(first.key(), "$ref" | "$id" | "$db"))
        .then(|| condition.as_doc())?
}

fn constant(expression: Value<'_>) -> Option<Value<'_>> {
    match expression.kind() {
        Kind::Document => {
            expression.as_doc()?.first().filter(|only| only.key() == "$literal").map(|only| only.value)
        }
        Kind::String if expression.text().starts_with(b"$") => None,
        _ => Some(expression),
    }
}

/// Every value that compares with this one.
fn bracket(value: Value<'_>) -> Interval {
    let tag = order::tag(value.kind());
    Interval { low: vec![tag], high: vec![tag + 1] }
}

fn contains(value: Value<'_>, wanted: fn(Value<'_>) -> bool) -> bool {
    wanted(value)
        || value.children().is_some_and(|children| children.values().any(|child| contains(child, wanted)))
}

fn is_text(value: Value<'_>) -> bool {
    matches!(value.kind(), Kind::String | Kind::Symbol)
}

/// Whether an equal number of another type has another hash. A scope may hide such a number.
fn hashes_two_ways(value: Value<'_>) -> bool {
    match value.kind() {
        Kind::Double | Kind::Decimal => value.as_i64().is_none() && !value.as_f64().is_some_and(f64::is_nan),
        kind => kind == Kind::CodeWithScope,
    }
}
