//! Each accumulator as partial values that the shards compute, and an expression that finishes them.
//!
//! `mongod`'s own partial formats are closed to ordinary clients and differ between versions, so
//! these use nothing but public operators.

use shardgate_protocol::{Array, Builder, Doc, Document, Kind, Put, Value, array, doc};

use super::Partials;
use super::fields::is_name;
use super::sort::is_by_fields;

/// 2^41 + 1. Multiplying by it and subtracting twice leaves a double's first 12 bits.
const SPLITTER: f64 = 2_199_023_255_553.0;
/// Beyond this, that multiplication could overflow.
const SPLIT_BELOW: f64 = 1e290;
/// A Decimal128 zero. Adding it makes `$sum` answer with 34 digits.
const DECIMAL_ZERO: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x40, 0x30];

/// The accumulators of one group, split.
#[derive(Default)]
pub(super) struct Accumulators {
    /// Sums keep what a double would round away, which slows the shards down.
    is_precise: bool,
    /// Tells these partial fields from those of another facet.
    prefix: String,
    /// The partial fields that hold sums which aren't precise.
    pub sums: Vec<String>,
    /// For the shards' group.
    pub partial: Builder,
    /// For the merging group.
    pub merging: Builder,
    /// The output fields, as expressions over the merging group's.
    pub finishing: Builder,
    /// Partial fields whose items must each become a row of the merging group's input.
    pub spread: Vec<String>,
    /// Some value depends on the order of the input.
    pub is_ordered: bool,
    /// Some partial value grows with its input.
    pub grows: bool,
    fields: usize,
}

impl Accumulators {
    pub fn new(partials: Partials, prefix: &str) -> Accumulators {
        Accumulators {
            is_precise: partials == Partials::Precise,
            prefix: prefix.into(),
            ..Accumulators::default()
        }
    }

    /// Adds one output field, or fails if it can't be split. `sort` is the order of the input, if it has one.
    pub fn add(&mut self, name: &str, spec: Doc<'_>, sort: Option<Doc<'_>>) -> Option<()> {
        let accumulator = spec.first().filter(|_| spec.iter().count() == 1)?;
        let (operator, input) = (accumulator.key(), accumulator.value);
        // An array here is an error, which `mongod` should be the one to report.
        if input.kind() == Kind::Array {
            return None;
        }
        let options = input.as_doc().unwrap_or_default();
        let finished = match (operator, sort) {
            ("$count", _) if input.as_doc()?.is_empty() => doc! { "$sum" => self.gather("$sum", 1) },
            ("$sum", _) if input.kind() == Kind::Int32 => doc! { "$sum" => self.gather("$sum", input) },
            ("$sum", _) => self.sum(input),
            ("$avg", _) => {
                let (sum, count) = (self.sum(input), doc! { "$sum" => self.count_numbers(input) });
                cond(&count, doc! { "$divide" => [&sum, &count] }, Value::NULL)
            }
            ("$stdDevPop" | "$stdDevSamp", _) => self.deviation(input, i32::from(operator == "$stdDevSamp")),
            ("$min" | "$max", _) => doc! { operator => self.gather(operator, input) },
            ("$addToSet" | "$setUnion", _) => self.gather_items(operator, input, "$setUnion"),
            ("$minN" | "$maxN", _) | ("$firstN" | "$lastN", None) => {
                let n = constant_n(options)?;
                doc! { operator => doc! { "n" => n, "input" => self.gather_items(operator, input, "$concatArrays") } }
            }
            ("$first" | "$last" | "$mergeObjects", None) => {
                self.grows |= operator == "$mergeObjects";
                doc! { operator => self.gather(operator, input) }
            }
            ("$push" | "$concatArrays", None) => self.gather_items(operator, input, "$concatArrays"),
            ("$first" | "$last", Some(sort)) if is_rankable(sort) => self.outermost(operator, input, sort),
            ("$firstN" | "$lastN", Some(sort)) if is_rankable(sort) => {
                let partial = options.with("input", candidate(options.get("input")?, sort));
                self.ranked(operator, partial, sort, Some(constant_n(options)?), operator == "$firstN")
            }
            ("$top" | "$bottom" | "$topN" | "$bottomN", _) => {
                let by = options.get_doc("sortBy").filter(|by| is_rankable(*by))?;
                let n = if operator.ends_with('N') { Some(constant_n(options)?) } else { None };
                let partial = options.with("output", candidate(options.get("output")?, by));
                self.ranked(operator, partial, by, n, operator.starts_with("$top"))
            }
            _ => return None,
        };
        self.is_ordered |= matches!(operator, "$first" | "$last" | "$firstN" | "$lastN");
        self.finishing.put(name, finished);
        Some(())
    }

    fn partial_field(&mut self, operator: &str, input: impl Put) -> String {
        let field = format!("{}p{}", self.prefix, self.fields);
        self.fields += 1;
        self.partial.put(&field, doc! { operator => input });
        field
    }

    /// Returns the path of an array with each shard's value.
    fn gather(&mut self, operator: &str, input: impl Put) -> String {
        let field = self.partial_field(operator, input);
        self.merging.put(&field, doc! { "$push" => format!("${field}") });
        format!("${field}")
    }

    /// Joins the shards' arrays with `join`.
    fn gather_items(&mut self, operator: &str, input: impl Put, join: &str) -> Document {
        self.grows = true;
        let step = doc! { join => ["$$value", "$$this"] };
        doc! { "$reduce" => doc! { "input" => self.gather(operator, input), "initialValue" => array![], "in" => step } }
    }

    fn count_numbers(&mut self, input: Value<'_>) -> String {
        self.gather("$sum", cond(doc! { "$isNumber" => [input] }, 1, 0))
    }

    fn sum(&mut self, input: Value<'_>) -> Document {
        if self.is_precise {
            return self.precise_sum(input);
        }
        let totals = self.gather("$sum", input);
        self.sums.push(totals[1..].to_owned());
        doc! { "$sum" => totals }
    }

    /// `mongod` adds in twice a double's precision and rounds once. A shard's total would be rounded
    /// too early, so each number is cut into a coarse part, whose total rarely needs rounding, and a fine
    /// part, whose rounding is far below the result's. The fine total never overflows, so its type is
    /// the widest among the inputs, which is what decides the result's.
    fn precise_sum(&mut self, input: Value<'_>) -> Document {
        let coarse = self.gather(
            "$sum",
            with_value(input, |x| {
                let long = doc! { "$subtract" => array![x, low_word(x)] };
                by_type(x, leading_bits(x), long, x)
            }),
        );
        let fine = self.gather(
            "$sum",
            with_value(input, |x| {
                let rest = cond(is_splittable(x), doc! { "$subtract" => array![x, split(x)] }, 0.0);
                by_type(x, rest, low_word(x), 0)
            }),
        );
        let decimal_zero = Value::new(Kind::Decimal, &DECIMAL_ZERO);
        // The last zero also has `$sum` take in the rounding error that it has been carrying.
        let total =
            |extra| doc! { "$sum" => doc! { "$concatArrays" => array![coarse, fine, array![extra, 0]] } };
        let widest = doc! { "$type" => doc! { "$sum" => fine } };
        let is_settled = doc! { "$in" => array![doc! { "$type" => "$$total" }, array![widest, "decimal"]] };
        // A shard's total overflowed, though the whole may fit.
        let narrowed = doc! { "input" => total(decimal_zero), "to" => widest, "onError" => "$$total" };
        let settled = cond(is_settled, "$$total", doc! { "$convert" => narrowed });
        doc! { "$let" => doc! { "vars" => doc! { "total" => total(None) }, "in" => settled } }
    }

    /// Combines each shard's count, mean and deviation. `lost` is the degrees of freedom lost.
    fn deviation(&mut self, input: Value<'_>, lost: i32) -> Document {
        let counts = self.count_numbers(input);
        let shards = array![counts, self.gather("$avg", input), self.gather("$stdDevPop", input)];
        let [count, mean, deviation] =
            [0, 1, 2].map(|index| doc! { "$toDouble" => doc! { "$arrayElemAt" => array!["$$this", index] } });
        let total = |term: Document| {
            let each = doc! { "input" => doc! { "$zip" => doc! { "inputs" => shards } }, "in" => term };
            doc! { "$sum" => doc! { "$map" => each } }
        };
        let times_count = |factor: &Document| doc! { "$multiply" => [&count, factor] };
        let square = |value: &Document| doc! { "$multiply" => [value, value] };
        let all = doc! { "$sum" => counts };
        let whole_mean = doc! { "$divide" => [total(times_count(&mean)), all.clone()] };
        let offset = doc! { "$subtract" => array![mean, "$$mean"] };
        let squares = total(times_count(&doc! { "$add" => [square(&deviation), square(&offset)] }));
        let variance = doc! { "$divide" => [squares, doc! { "$subtract" => array![all, lost] }] };
        let result = doc! { "vars" => doc! { "mean" => whole_mean }, "in" => doc! { "$sqrt" => variance } };
        cond(doc! { "$gt" => array![all, lost] }, doc! { "$let" => result }, Value::NULL)
    }

    /// `$first` or `$last` of sorted input. A [`candidate`] would do, but costs a shard an object for each document.
    fn outermost(&mut self, operator: &str, input: Value<'_>, sort: Doc<'_>) -> Document {
        let (pick, best) = if operator == "$first" { ("$top", -1) } else { ("$bottom", 1) };
        let mut by = Builder::new();
        // Rows that stand for other accumulators' items lack this, and must lose.
        by.put(self.partial_field(operator, true), best);
        for part in sort {
            by.put(self.partial_field(operator, format!("${}", part.key())), part.value);
        }
        let field = self.partial_field(operator, input);
        let output = [format!("${field}")];
        self.merging.put(&field, doc! { pick => doc! { "sortBy" => by.finish(), "output" => output } });
        doc! { "$first" => format!("${field}") }
    }

    /// Picks the first or last `n` of the shards' [`candidate`]s by `sort`, or just one.
    fn ranked(
        &mut self,
        operator: &str,
        partial: Document,
        sort: Doc<'_>,
        n: Option<i64>,
        first: bool,
    ) -> Document {
        let field = self.partial_field(operator, partial);
        let row = if n.is_some() { format!("{field}Item") } else { field.clone() };
        // Rows that stand for other accumulators' items have no candidate, and must lose.
        let mut by = Builder::new();
        by.put(format!("{row}.present"), if first { -1 } else { 1 });
        for part in sort {
            by.put(format!("{row}.by.{}", part.key()), part.value);
        }
        let pick = doc! { "n" => n.unwrap_or(1), "sortBy" => by.finish(), "output" => format!("${row}") };
        self.merging.put(&field, doc! { if first { "$topN" } else { "$bottomN" } => pick });
        let present = doc! { "$filter" => doc! { "input" => format!("${field}"), "cond" => "$$this" } };
        let values =
            doc! { "$map" => doc! { "input" => present, "in" => doc! { "$first" => "$$this.value" } } };
        if n.is_none() {
            return doc! { "$first" => values };
        }
        self.grows = true;
        self.spread.push(field);
        values
    }
}

/// A value together with the fields that rank it. Inside an array, a missing value becomes null.
fn candidate(value: Value<'_>, sort: Doc<'_>) -> Document {
    let mut by = Builder::new();
    for part in sort {
        by.put(part.name, format!("${}", part.key()));
    }
    doc! { "present" => true, "value" => [value], "by" => by.finish() }
}

/// `$top` follows a dotted path through arrays in another way than `$sort` does.
fn is_rankable(sort: Doc<'_>) -> bool {
    is_by_fields(sort) && sort.iter().all(|by| is_name(by.key()))
}

fn constant_n(options: Doc<'_>) -> Option<i64> {
    options.get_i64("n").filter(|n| *n > 0)
}

/// An expression that uses `input` several times and evaluates it once.
fn with_value(input: Value<'_>, body: impl Fn(&str) -> Document) -> Document {
    match input.as_str().filter(|path| path.starts_with('$')) {
        Some(path) => body(path),
        None => doc! { "$let" => doc! { "vars" => doc! { "x" => input }, "in" => body("$$x") } },
    }
}

fn by_type(x: &str, double: Document, long: Document, other: impl Put) -> Document {
    cond(is_type(x, "double"), double, cond(is_type(x, "long"), long, other))
}

fn is_type(x: &str, name: &str) -> Document {
    doc! { "$eq" => array![doc! { "$type" => x }, name] }
}

fn leading_bits(x: &str) -> Document {
    cond(is_splittable(x), split(x), x)
}

fn is_splittable(x: &str) -> Document {
    doc! { "$lt" => array![doc! { "$abs" => x }, SPLIT_BELOW] }
}

/// Veltkamp's splitting.
fn split(x: &str) -> Document {
    let scaled = doc! { "$multiply" => array![x, SPLITTER] };
    doc! { "$subtract" => [&scaled, &doc! { "$subtract" => array![scaled, x] }] }
}

fn low_word(x: &str) -> Document {
    doc! { "$mod" => array![x, 1_i64 << 32] }
}

fn cond(test: impl Put, then: impl Put, otherwise: impl Put) -> Document {
    let parts: Array = array![test, then, otherwise];
    doc! { "$cond" => parts }
}
