//! Random pipelines that have exactly one right answer.
//!
//! A stage that depends on order is used only after a sort that leaves no ties.

use bson::{Bson, bson};
use rand::prelude::*;

use crate::compare::Order;
use crate::data::{Database, WORDS, case_blind, key_value, pick};
use crate::pair::{items, set};

/// A command, and whether the order of its result is certain.
pub fn case(rng: &mut StdRng, database: &Database) -> (Bson, Order) {
    let collation = rng
        .random_bool(0.2)
        .then(|| pick(rng, bson!([case_blind(), {"locale": "simple"}, {"locale": "en"}])));
    let mut generator = Generator { rng, database, has_views: collation.is_none(), names: 0, growths: 0 };
    let mut pipeline = Pipeline::new();
    let mut collection = generator.collection();
    let searches = generator.rng.random_bool(0.12);
    if searches {
        collection = database.sharded[0].name;
        generator.search(&mut pipeline);
    }
    generator.extend(&mut pipeline, 0);
    let cursor = pick(generator.rng, bson!([{}, {}, {"batchSize": 0}, {"batchSize": 7}]));
    let limit = pick(generator.rng, bson!([3, {"$add": [1, 1]}]));
    let mut command = bson!({"aggregate": &collection, "pipeline": &pipeline.stages, "cursor": &cursor, "let": {"bound": &limit}});
    if !searches && generator.rng.random_bool(0.1) {
        set(&mut command, "apiVersion", bson!("1"));
        set(&mut command, "apiStrict", bson!(true));
    }
    if let Some(collation) = collation {
        set(&mut command, "collation", collation);
    }
    (command, if pipeline.is_ordered { Order::Exact } else { Order::Any })
}

#[derive(Clone)]
struct Pipeline {
    stages: Vec<Bson>,
    /// Fields that together tell every document from every other, if any are known.
    identity: Option<Vec<String>>,
    is_ordered: bool,
}

impl Pipeline {
    fn new() -> Pipeline {
        Pipeline { stages: Vec::new(), identity: Some(vec!["_id".into()]), is_ordered: false }
    }

    fn add(&mut self, stage: Bson) {
        self.stages.push(stage);
    }

    fn identify_by(&mut self, field: String) {
        self.identity.iter_mut().for_each(|fields| fields.push(field.clone()));
    }

    fn regroup(&mut self, identity: Option<&str>) {
        (self.identity, self.is_ordered) = (identity.map(|field| vec![field.into()]), false);
    }
}

struct Generator<'a> {
    rng: &'a mut StdRng,
    database: &'a Database,
    has_views: bool,
    names: usize,
    /// How many stages so far multiply the documents.
    growths: usize,
}

impl Generator<'_> {
    fn pick(&mut self, choices: Bson) -> Bson {
        pick(self.rng, choices)
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn may_grow(&mut self) -> bool {
        self.growths += 1;
        self.growths <= 2
    }

    fn collection(&mut self) -> &'static str {
        match self.rng.random_range(0..12) {
            0 | 1 => "plain",
            2 if self.has_views => "shaped",
            3 if self.has_views => "joined",
            _ => self.database.sharded.choose(self.rng).expect("there are some").name,
        }
    }

    fn extend(&mut self, pipeline: &mut Pipeline, depth: usize) {
        for _ in 0..self.rng.random_range(1..=if depth == 0 { 5 } else { 2 }) {
            match self.rng.random_range(0..26) {
                0..=3 => pipeline.add(bson!({"$match": self.filter()})),
                4..=6 => self.reshape(pipeline),
                7 if self.may_grow() => {
                    let (index, keeps) = (self.name("i"), self.rng.random_bool(0.5));
                    pipeline.add(bson!({"$unwind": {"path": "$t", "includeArrayIndex": &index, "preserveNullAndEmptyArrays": &keeps}}));
                    pipeline.identify_by(index);
                }
                8..=11 => self.sort(pipeline),
                12..=15 => self.group(pipeline),
                16 => self.summarise(pipeline),
                17 | 18 => self.window(pipeline),
                19..=21 if depth < 2 => self.lookup(pipeline, depth),
                22 if depth < 2 => self.graph(pipeline),
                23 if depth < 2 && self.may_grow() => self.union(pipeline, depth),
                24 if depth == 0 => return self.facet(pipeline),
                _ if pipeline.is_ordered => self.cut(pipeline),
                _ => pipeline.add(bson!({"$sample": {"size": 1_000_000}})),
            }
        }
    }

    fn search(&mut self, pipeline: &mut Pipeline) {
        let (filter, score) = (self.filter(), bson!({"$meta": "textScore"}));
        if self.rng.random_bool(0.5) {
            let near = bson!({"type": "Point", "coordinates": [self.rng.random_range(-9..9), 3]});
            let query = self.pick(bson!([{}, &filter]));
            pipeline.add(bson!({"$geoNear": {"near": &near, "distanceField": "far", "maxDistance": 2_000_000, "query": &query}}));
            return pipeline.is_ordered = true;
        }
        pipeline.add(
            bson!({"$match": {"$text": {"$search": self.pick(bson!(["red", "blue sky", "green -red"]))}}}),
        );
        if self.rng.random_bool(0.5) {
            pipeline.add(self.pick(bson!([{"$set": {"w": 1}}, {"$match": &filter}])));
        }
        if self.rng.random_bool(0.7) {
            pipeline.add(bson!({"$sort": {"score": &score, "_id": 1}}));
            pipeline.is_ordered = true;
            self.cut(pipeline);
        }
        pipeline.add(bson!({"$set": {"score": &score}}));
    }

    fn filter(&mut self) -> Bson {
        let (key, other, small) = (key_value(self.rng), key_value(self.rng), self.rng.random_range(0..5));
        let word = WORDS.choose(self.rng).copied();
        self.pick(bson!([
            {"k": &key}, {"k": {"$in": [&key, &other]}}, {"k": {"$gte": &key}}, {"g": &small}, {"g": {"$lte": &small}},
            {"g": &small, "s": &word}, {"s": &word}, {"s": {"$gt": &word}}, {"_id": {"$lt": small * 12}}, {"_id": &small},
            {"o.x": {"$gte": &small}}, {"t": &small}, {"r": {"$exists": true}}, {"p.q": {"$ne": &small}},
            {"$or": [{"g": &small}, {"k": &key}]}, {"$expr": {"$gte": ["$g", "$$bound"]}}, {"$expr": {"$eq": ["$k", "$$bound"]}},
        ]))
    }

    fn reshape(&mut self, pipeline: &mut Pipeline) {
        let mut kept = bson!({"g": 1, "s": 1, "n": 1, "t": 1, "r": 1, "k": "$o.x"});
        for field in pipeline.identity.iter().flatten() {
            set(&mut kept, field.split('.').next().expect("a name"), bson!(1));
        }
        pipeline.add(self.pick(bson!([
            {"$project": &kept},
            {"$project": {"f": 0, "text": 0}},
            {"$unset": ["k", "at"]},
            {"$set": {"k": "$g", "g": {"$mod": ["$r", 4]}}},
            {"$addFields": {"o": {"x": "$$bound"}, "whole": {"$size": {"$objectToArray": "$$ROOT"}}}},
            {"$replaceWith": {"$mergeObjects": ["$$ROOT", {"r": "$o.x"}]}},
            {"$redact": {"$cond": [{"$eq": ["$g", 1]}, "$$PRUNE", "$$KEEP"]}},
        ])));
    }

    /// A sort that leaves no ties, if there is one.
    fn total_order(&mut self, pipeline: &Pipeline) -> Option<Bson> {
        let mut by = bson!({});
        let leading = self.pick(bson!([
            [],
            ["g"],
            ["s"],
            ["k"],
            ["n"],
            ["t"],
            ["o.x"],
            ["p.q"],
            ["s", "g"],
            ["d", "k"]
        ]));
        let leading = leading.as_array()?.iter().filter_map(Bson::as_str);
        for field in leading.chain(pipeline.identity.as_ref()?.iter().map(String::as_str)) {
            set(&mut by, field, self.pick(bson!([1, -1])));
        }
        Some(by)
    }

    fn sort(&mut self, pipeline: &mut Pipeline) {
        let Some(by) = self.total_order(pipeline) else { return };
        pipeline.add(bson!({"$sort": &by}));
        pipeline.is_ordered = true;
        match self.rng.random_range(0..4) {
            0 | 1 => self.cut(pipeline),
            2 => self.group(pipeline),
            _ => {}
        }
    }

    fn cut(&mut self, pipeline: &mut Pipeline) {
        for _ in 0..self.rng.random_range(1..=2) {
            let (skip, limit) = (self.rng.random_range(0..8), self.rng.random_range(1..30));
            pipeline.add(self.pick(bson!([{"$skip": &skip}, {"$limit": &limit}, {"$limit": &limit}])));
        }
    }

    /// Later stages read none of these outputs but the count, which is named `g`.
    fn accumulators(&mut self, pipeline: &Pipeline, in_order: bool) -> Bson {
        let mut outputs = bson!({"g": self.pick(bson!([{"$sum": 1}, {"$count": {}}]))});
        for _ in 0..self.rng.random_range(0..4) {
            let number =
                self.pick(bson!(["$n", "$d", {"$divide": ["$r", 8]}, "$g", "$r", {"$multiply": ["$g", 2]}]));
            let (any, n) = (self.pick(bson!(["$k", "$n", "$r", "$o.x", "$t"])), self.rng.random_range(1..4));
            // mongod's two engines rank a path through an array differently here.
            let by = self.total_order(pipeline).filter(|by| by["p.q"] == Bson::Null);
            let (prefix, choices) = match (self.rng.random_range(0..7), by) {
                (0, _) => ("bag", bson!([{"$push": &any}, {"$addToSet": &any}])),
                (1, _) => (
                    "about",
                    bson!([{"$stdDevPop": "$r"}, {"$stdDevSamp": "$r"}, {"$sum": "$f"}, {"$avg": "$f"}]),
                ),
                (2, _) => (
                    "v",
                    bson!([{"$min": &any}, {"$max": &any}, {"$minN": {"input": &any, "n": &n}}, {"$maxN": {"input": &any, "n": &n}}]),
                ),
                (3, Some(by)) => (
                    "v",
                    bson!([
                        {"$top": {"sortBy": &by, "output": &any}}, {"$bottom": {"sortBy": &by, "output": ["$s", &any]}},
                        {"$topN": {"sortBy": &by, "output": "$s", "n": &n}}, {"$bottomN": {"sortBy": &by, "output": &any, "n": &n}},
                    ]),
                ),
                (4 | 5, _) if in_order => (
                    "v",
                    bson!([
                        {"$first": &any}, {"$last": &any}, {"$first": "$$ROOT"}, {"$push": "$s"}, {"$mergeObjects": "$o"},
                        {"$firstN": {"input": &any, "n": &n}}, {"$lastN": {"input": "$s", "n": &n}},
                    ]),
                ),
                _ => ("v", bson!([{"$sum": &number}, {"$avg": &number}])),
            };
            let name = self.name(prefix);
            set(&mut outputs, name, self.pick(choices));
        }
        outputs
    }

    fn group(&mut self, pipeline: &mut Pipeline) {
        let id = self
            .pick(bson!([null, "$g", "$k", "$s", "$o.x", "$r", {"g": "$g", "k": "$k"}, {"$gt": ["$r", 30]}]));
        let mut spec = self.accumulators(pipeline, pipeline.is_ordered);
        set(&mut spec, "_id", id.clone());
        pipeline.add(bson!({"$group": &spec}));
        pipeline.regroup(Some("_id"));
        if id.as_str() == Some("$s") {
            // Any spelling may stand for a group, and several groups may have one.
            pipeline.add(bson!({"$set": {"_id": {"$toLower": "$_id"}}}));
            pipeline.identity = None;
        }
    }

    fn summarise(&mut self, pipeline: &mut Pipeline) {
        let output = self.accumulators(pipeline, false);
        let stage = self.pick(bson!([
            {"$count": "g"},
            {"$sortByCount": "$k"},
            {"$bucket": {"groupBy": "$r", "boundaries": [0, 10, 35, 60], "default": "other", "output": &output}},
            {"$bucket": {"groupBy": "$g", "boundaries": [0, 2, 4], "default": -1}},
            {"$bucketAuto": {"groupBy": "$r", "buckets": 3, "output": &output}},
        ]));
        pipeline.regroup(Some("_id"));
        pipeline.is_ordered = stage["$sortByCount"] == Bson::Null;
        pipeline.add(stage);
    }

    fn window(&mut self, pipeline: &mut Pipeline) {
        let (name, Some(by)) = (self.name("v"), self.total_order(pipeline)) else { return };
        // These stages order arrays and paths in their own ways.
        let is_simple = ["t", "p.q"].iter().all(|field| by[*field] == Bson::Null);
        pipeline.is_ordered = false;
        match self.rng.random_range(0..3) {
            0 if is_simple => {
                let output = self.pick(bson!([
                    {"$sum": "$g", "window": {"documents": ["unbounded", "current"]}},
                    {"$shift": {"output": "$r", "by": 1}},
                    {"$max": "$r", "window": {"documents": [-1, 2]}},
                ]));
                pipeline.add(bson!({"$setWindowFields": {"partitionBy": "$g", "sortBy": &by, "output": {name: &output}}}));
            }
            1 if is_simple => {
                pipeline.add(bson!({"$set": {&name: "$r"}}));
                pipeline.add(bson!({"$fill": {"sortBy": &by, "output": {name: {"method": "locf"}}}}));
            }
            _ => {
                pipeline.add(bson!({"$match": {"r": {"$gte": 0}}}));
                pipeline.add(bson!({"$densify": {"field": "r", "range": {"step": 9, "bounds": "full"}}}));
                pipeline.identify_by("r".into());
            }
        }
    }

    fn lookup(&mut self, pipeline: &mut Pipeline, depth: usize) {
        let (name, mut inner) = (self.name("bag"), Pipeline::new());
        let fields = items(self.pick(bson!([
            ["r", "_id"],
            ["r", "r"],
            ["k", "k"],
            ["s", "s"],
            ["t", "_id"],
            ["g", "t"],
            ["p.q", "r"],
            ["r", "p.q"],
            ["o.x", "k"]
        ])));
        let mut spec = bson!({"from": self.collection(), "as": &name});
        let form = self.rng.random_range(0..6);
        if form < 4 {
            set(&mut spec, "localField", fields[0].clone());
            set(&mut spec, "foreignField", fields[1].clone());
        }
        if form == 4 {
            let variable = self.name("outer");
            set(&mut spec, "let", bson!({&variable: self.pick(bson!(["$k", "$g", "$r"]))}));
            let field = self.pick(bson!(["$k", "$_id", "$o.x"]));
            inner.add(bson!({"$match": {"$expr": {"$eq": [&field, format!("$${variable}")]}}}));
        }
        if form == 5 {
            inner.add(bson!({"$match": {"_id": {"$in": [3, 22, 50]}}}));
        }
        if form >= 3 {
            self.extend(&mut inner, depth + 1);
            set(&mut spec, "pipeline", bson!(&inner.stages));
        }
        pipeline.add(bson!({"$lookup": &spec}));
        self.after_join(pipeline, name, inner.identity);
    }

    fn graph(&mut self, pipeline: &mut Pipeline) {
        let name = self.name("bag");
        let fields = items(self.pick(bson!([
            ["$r", "r", "_id"],
            ["$t", "t", "_id"],
            ["$g", "p.q", "r"],
            ["$k", "r", "k"],
            ["$s", "r", "s"]
        ])));
        let mut spec = bson!({
            "from": self.collection(), "as": &name, "startWith": &fields[0], "connectFromField": &fields[1], "connectToField": &fields[2],
        });
        let options = [
            ("maxDepth", self.pick(bson!([0, 1, 2]))),
            ("depthField", bson!("depth")),
            ("restrictSearchWithMatch", bson!({"g": {"$ne": 3}})),
        ];
        for (option, value) in options {
            if self.rng.random_bool(0.6) {
                set(&mut spec, option, value);
            }
        }
        pipeline.add(bson!({"$graphLookup": &spec}));
        self.after_join(pipeline, name, Pipeline::new().identity);
    }

    fn after_join(&mut self, pipeline: &mut Pipeline, name: String, identity: Option<Vec<String>>) {
        if self.rng.random_bool(0.3) && self.may_grow() {
            pipeline.add(bson!({"$unwind": {"path": format!("${name}"), "preserveNullAndEmptyArrays": self.rng.random_bool(0.5)}}));
            pipeline.identity = pipeline.identity.take().filter(|_| identity.is_some());
            identity.into_iter().flatten().for_each(|field| pipeline.identify_by(format!("{name}.{field}")));
            pipeline.is_ordered = false;
        }
    }

    fn union(&mut self, pipeline: &mut Pipeline, depth: usize) {
        let (tag, mut other) = (self.name("side"), Pipeline::new());
        self.extend(&mut other, depth + 1);
        other.add(bson!({"$set": {&tag: 1}}));
        pipeline.add(bson!({"$unionWith": {"coll": self.collection(), "pipeline": &other.stages}}));
        pipeline.is_ordered &= other.is_ordered;
        pipeline.identity = pipeline
            .identity
            .take()
            .zip(other.identity)
            .map(|(ours, theirs)| [ours, theirs, vec![tag]].concat());
    }

    fn facet(&mut self, pipeline: &mut Pipeline) {
        let mut facets = bson!({});
        for _ in 0..self.rng.random_range(1..4) {
            let mut facet = Pipeline { stages: vec![bson!({"$match": {}})], ..pipeline.clone() };
            self.extend(&mut facet, 1);
            let name = self.name(if facet.is_ordered { "list" } else { "bag" });
            set(&mut facets, name, bson!(&facet.stages));
        }
        pipeline.add(bson!({"$facet": &facets}));
    }
}
