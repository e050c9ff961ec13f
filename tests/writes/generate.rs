//! Random commands whose result is the same wherever the documents are.
//!
//! Each document has a number `u` of its own, and a write to one document always names that, its `_id`
//! or an order that ends in `_id`.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, Timestamp, bson, doc, oid::ObjectId};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use shardgate_protocol::Doc;

use crate::kit::{delete, insert, raw, update, with};

pub struct Generator {
    rng: StdRng,
    values: Vec<Bson>,
    /// The key's paths, but for `_id`.
    paths: Vec<String>,
    next: i32,
    /// Documents compete for values of `e`, which has a unique index.
    pub contested: bool,
    /// What the collection holds now.
    pub documents: Vec<Document>,
}

/// Key values of many types, with equal numbers of different types and strings that collations confuse.
pub fn values() -> Vec<Bson> {
    let bytes = |bytes: &[u8]| Bson::Binary(Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() });
    let mut values =
        vec![Bson::MinKey, Bson::Null, Bson::MaxKey, true.into(), false.into(), bytes(b"z"), bytes(b"aa")];
    values.extend((-3..9).map(Bson::Int32));
    values.extend([
        bson!(2.0),
        bson!(2.5),
        bson!(3_i64),
        bson!(-0.0),
        bson!(f64::NAN),
        bson!(1e300),
        bson!(i64::MAX),
    ]);
    values.extend(["", "a", "A", "b", "B", "ab", "é", "$x", "z"].map(Bson::from));
    values.extend([bson!({}), bson!({ "x": 1 }), bson!({ "x": "a" }), bson!({ "x": "A", "y": 2 })]);
    values.extend([DateTime::from_millis(-5), DateTime::from_millis(5)].map(Bson::from));
    values.extend([Bson::Decimal128("4.0".parse().unwrap()), ObjectId::from_bytes([7; 12]).into()]);
    values.push(Timestamp { time: 1, increment: 2 }.into());
    values
}

impl Generator {
    pub fn new(seed: u64, key: &Document) -> Generator {
        let paths = key.keys().filter(|path| *path != "_id").cloned().collect();
        Generator {
            rng: StdRng::seed_from_u64(seed),
            values: values(),
            paths,
            next: 0,
            contested: false,
            documents: Vec::new(),
        }
    }

    pub fn command(&mut self) -> Document {
        match self.rng.random_range(0..23) {
            0..=2 => self.inserts(),
            20.. => self.run_by_id(),
            3..=7 => self.batch("update", "updates", Generator::update),
            8 => self.batch("delete", "deletes", Generator::delete),
            9..=11 => self.find_and_modify(),
            12 => {
                let filter = self.filter();
                let statement = doc! { "q": filter, "u": self.harmless_change(), "multi": true };
                update(self.collated(statement))
            }
            13 => {
                // Each document's key may change, so it is kept to a few.
                let first = self.rng.random_range(0..self.next.max(1));
                let filter = doc! { "u": { "$gte": first, "$lt": first + 3 } };
                update(doc! { "q": filter, "u": self.key_change(), "multi": true })
            }
            14 if self.documents.len() > 40 => delete(doc! { "$and": [self.filter(), { "g": 0 }] }, 0),
            14..=17 => self.find(),
            18 => {
                let count = doc! { "count": "c", "query": self.filter() };
                self.collated(count)
            }
            _ => {
                doc! { "distinct": "c", "key": *["g", "tags", "u"].choose(&mut self.rng).unwrap(), "query": self.filter() }
            }
        }
    }

    pub fn document(&mut self) -> Document {
        self.next += 1;
        let mut document = doc! { "_id": self.id(), "u": self.next };
        document.extend(self.body());
        document
    }

    /// Unique under any collation, and of several types.
    fn id(&mut self) -> Bson {
        let number = self.next;
        match self.rng.random_range(0..6) {
            0 => bson!(format!("id{number}")),
            1 => bson!({ "n": number }),
            2 => bson!(f64::from(number) + 0.5),
            3 => ObjectId::from_parts(number as u32, [1; 5], [0; 3]).into(),
            _ => bson!(number),
        }
    }

    fn body(&mut self) -> Document {
        let mut body =
            doc! { "g": self.rng.random_range(0..4), "n": self.rng.random_range(0..9), "tags": [1, 2, 3] };
        if self.contested && !self.chance(4) {
            body.insert("e", self.term());
        }
        for path in self.paths.clone() {
            match (self.rng.random_ratio(9, 10), path.split_once('.')) {
                (false, _) => None,
                (true, Some((outer, inner))) => body.insert(outer, doc! { inner: self.value(), "other": 1 }),
                (true, None) => body.insert(path, self.value()),
            };
        }
        body
    }

    fn term(&mut self) -> Bson {
        let number = self.rng.random_range(0..150);
        match self.rng.random_range(0..6) {
            0 => bson!(f64::from(number)),
            1 => bson!([number, self.rng.random_range(1000..i32::MAX)]),
            _ => bson!(number),
        }
    }

    fn value(&mut self) -> Bson {
        self.values.choose(&mut self.rng).unwrap().clone()
    }

    fn chance(&mut self, one_in: u32) -> bool {
        self.rng.random_ratio(1, one_in)
    }

    fn path(&mut self) -> String {
        self.paths.choose(&mut self.rng).map_or("_id".into(), Clone::clone)
    }

    fn existing(&mut self) -> Option<Document> {
        self.documents.choose(&mut self.rng).cloned()
    }

    fn collated(&mut self, command: Document) -> Document {
        match self.rng.random_range(0..10) {
            0 => with(command, doc! { "collation": { "locale": "en", "strength": 1 } }),
            1 => with(command, doc! { "collation": { "locale": "simple" } }),
            _ => command,
        }
    }

    fn filter(&mut self) -> Document {
        let path = self.path();
        let mut value = || match self.existing().filter(|_| path == "_id") {
            Some(document) => document.get("_id").unwrap().clone(),
            None => self.value(),
        };
        let (one, other) = (value(), value());
        match self.rng.random_range(0..13) {
            0 => doc! {},
            1..=3 => doc! { path: one },
            4 => doc! { path: { "$in": [one, other] } },
            5 => doc! { path: { "$gte": one } },
            6 => doc! { path: { "$gt": one, "$lte": other } },
            7 => doc! { path: { "$lt": one }, "g": { "$ne": 1 } },
            8 => doc! { "$or": [self.filter(), self.filter()] },
            9 => doc! { "$and": [self.filter(), self.filter()] },
            10 => doc! { "$expr": { "$eq": [format!("${path}"), { "$literal": one }] } },
            11 if self.contested => {
                doc! { "e": { "$in": [self.rng.random_range(0..150), self.rng.random_range(0..150)] } }
            }
            11 => doc! { path: { "$ne": one } },
            _ => doc! { "g": self.rng.random_range(0..4) },
        }
    }

    /// A filter for one document at most, with all, part or none of its key.
    fn filter_for(&mut self, document: &Document) -> Document {
        let name = if self.chance(2) { "_id" } else { "u" };
        let mut filter = doc! { name: document.get(name) };
        let (bytes, whole) = (raw(document), self.chance(2));
        for path in self.paths.clone() {
            if whole || self.chance(4) {
                let value = shardgate_protocol::doc! { "v" => Doc::get_path(bytes.doc(), &path) };
                filter.insert(path, value.to_bson().unwrap().remove("v").unwrap_or(Bson::Null));
            }
        }
        filter
    }

    fn harmless_change(&mut self) -> Bson {
        match self.rng.random_range(0..6) {
            5 => {
                bson!([{ "$replaceWith": { "$arrayToObject": { "$objectToArray": "$$ROOT" } } }, { "$set": { "n": 1 } }])
            }
            0 => bson!({ "$set": { "g": self.rng.random_range(0..4) } }),
            1 => bson!([{ "$set": { "n": { "$sum": ["$n", "$g"] } } }]),
            2 => bson!({ "$addToSet": { "tags": self.rng.random_range(0..6) }, "$max": { "n": 3 } }),
            3 => bson!([{ "$replaceWith": { "$mergeObjects": ["$$ROOT", { "n": 0 }] } }]),
            _ => bson!({ "$inc": { "n": 1 } }),
        }
    }

    /// It always differs: whether an equal one modifies a document depends on the order of an upsert's fields.
    fn replacement(&mut self, document: Document) -> Bson {
        with(document, doc! { "n": self.rng.random_range(-1_000_000_000..0) }).into()
    }

    fn key_change(&mut self) -> Bson {
        let Some(path) = self.paths.choose(&mut self.rng).cloned() else { return self.harmless_change() };
        match self.rng.random_range(0..5) {
            0 => bson!({ "$unset": { path: 1 } }),
            1 => bson!([{ "$set": { path: "$g" } }]),
            2 => bson!({ "$max": { path: self.value() }, "$inc": { "n": 1 } }),
            _ => bson!({ "$set": { path: self.value() } }),
        }
    }

    /// A filter, an update and whether to upsert. An upsert gives its document an `_id` and a `u`.
    fn write_to_one(&mut self) -> (Document, Bson, bool) {
        let upsert = self.chance(3);
        let existing = self.existing().filter(|_| !self.chance(if upsert { 2 } else { 8 }));
        let document = existing.unwrap_or_else(|| self.document());
        let mut filter = self.filter_for(&document);
        let names = doc! { "_id": document.get("_id"), "u": document.get("u") };
        let change = match self.rng.random_range(0..10) {
            0 => with(names.clone(), self.body()).into(),
            1 => self.replacement(document),
            2 | 3 => self.key_change(),
            4 if !upsert => {
                filter.insert("tags", 2);
                bson!({ "$set": { "tags.$": 2, "n": 5 } })
            }
            5..=7 if self.contested => bson!({ "$set": { "e": self.term() } }),
            _ => self.harmless_change(),
        };
        if upsert {
            filter.extend(names);
        }
        (filter, change, upsert)
    }

    fn inserts(&mut self) -> Document {
        let mut documents: Vec<_> = (0..self.rng.random_range(1..8)).map(|_| self.document()).collect();
        if self.chance(3) {
            let at = self.rng.random_range(0..documents.len());
            documents.splice(at..at, self.existing());
        }
        with(insert(documents), doc! { "ordered": self.chance(2) })
    }

    fn batch(&mut self, name: &str, list: &str, statement: fn(&mut Generator) -> Document) -> Document {
        let statements: Vec<_> = (0..self.rng.random_range(1..4)).map(|_| statement(self)).collect();
        // A later upsert could meet the `_id` of a document whose key an earlier statement has changed.
        let alone = statements.iter().skip(1).any(|statement| statement.get_bool("upsert").unwrap_or(false));
        let statements = if alone { &statements[statements.len() - 1..] } else { &statements };
        doc! { name: "c", list: statements, "ordered": self.chance(2) }
    }

    /// What a driver's `bulkWrite` of whole documents, or of changes to them, sends.
    fn run_by_id(&mut self) -> Document {
        let deletes = self.chance(5);
        let statement = |_| {
            let existing = self.existing().filter(|_| !self.chance(4));
            let document = existing.unwrap_or_else(|| self.document());
            let names = doc! { "_id": document.get("_id"), "u": document.get("u") };
            let changed = with(document, doc! { "n": self.rng.random_range(0..3) });
            let change = match self.rng.random_range(0..20) {
                _ if deletes => return doc! { "q": names, "limit": 1 },
                0 => self.key_change(),
                1 => bson!({ "$push": { "u": 1 } }),
                2..7 => self.replacement(changed),
                7..11 => bson!({ "$set": changed }),
                11..13 => bson!({ "$setOnInsert": changed }),
                _ => self.harmless_change(),
            };
            doc! { "q": names, "u": change, "upsert": self.chance(2) }
        };
        let statements: Vec<_> = (0..if deletes { 4 } else { 12 }).map(statement).collect();
        let (name, list) = if deletes { ("delete", "deletes") } else { ("update", "updates") };
        doc! { name: "c", list: statements, "ordered": self.chance(2) }
    }

    fn update(&mut self) -> Document {
        let (filter, change, upsert) = self.write_to_one();
        let fails = !upsert && self.chance(12);
        let change = if fails { bson!({ "$push": { "u": 1 } }) } else { change };
        self.collated(doc! { "q": filter, "u": change, "upsert": upsert })
    }

    fn delete(&mut self) -> Document {
        let document = self.existing().unwrap_or_else(|| self.document());
        let statement = doc! { "q": self.filter_for(&document), "limit": 1 };
        self.collated(statement)
    }

    fn sort(&mut self) -> Document {
        let first = if self.chance(2) { self.path() } else { "n".into() };
        let mut direction = || if self.chance(2) { 1 } else { -1 };
        doc! { first: direction(), "_id": direction() }
    }

    fn find_and_modify(&mut self) -> Document {
        let action = match self.rng.random_range(0..6) {
            0 => doc! { "query": self.filter(), "sort": self.sort(), "remove": true },
            1 => {
                doc! { "query": self.filter(), "sort": self.sort(), "update": self.key_change(), "new": self.chance(2) }
            }
            2 | 3 => doc! { "query": self.filter(), "sort": self.sort(), "update": self.harmless_change() },
            _ => {
                let (filter, change, upsert) = self.write_to_one();
                doc! { "query": filter, "update": change, "upsert": upsert, "new": self.chance(2) }
            }
        };
        let fields = if self.chance(3) {
            doc! { "fields": { "u": 1, "n": 1 } }
        } else {
            doc! {}
        };
        self.collated(with(with(doc! { "findAndModify": "c" }, action), fields))
    }

    fn find(&mut self) -> Document {
        let mut find =
            doc! { "find": "c", "filter": self.filter(), "sort": self.sort(), "batchSize": 100_000 };
        if self.chance(2) {
            find.extend(doc! { "skip": self.rng.random_range(0..4), "limit": self.rng.random_range(0..9) });
        }
        if self.chance(3) {
            find.insert(
                "projection",
                if self.chance(2) {
                    doc! { "u": 1, "_id": 0 }
                } else {
                    doc! { "n": 0 }
                },
            );
        }
        self.collated(find)
    }
}
