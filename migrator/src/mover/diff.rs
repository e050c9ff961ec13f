//! Finds where two streams of documents differ, in bounded memory and without I/O.
//!
//! The streams may be in any order, but the closer their orders are, the less is remembered.

use std::collections::{HashMap, VecDeque};

use shardgate_protocol::Document;

use super::scan::id_of;

#[derive(Default)]
pub(super) struct Diff {
    /// What each stream has delivered and the other has not yet been compared with.
    pub queues: [VecDeque<Document>; 2],
    /// By `{_id}`: the stream that had it, and the document.
    unmatched: HashMap<Document, (usize, Document)>,
    unmatched_bytes: usize,
    differing: Vec<Document>,
}

impl Diff {
    /// Compares until a stream that has not `ended` must deliver more.
    pub fn advance(&mut self, ended: [bool; 2]) {
        while (0..2).all(|side| ended[side] || !self.queues[side].is_empty()) {
            match [self.queues[0].pop_front(), self.queues[1].pop_front()] {
                [None, None] => return,
                [a, b] if a == b => {}
                pair => {
                    for (side, document) in pair.into_iter().enumerate() {
                        document.into_iter().for_each(|document| self.meet(side, &document));
                    }
                }
            }
        }
    }

    fn meet(&mut self, side: usize, document: &Document) {
        let id = id_of(document.doc());
        match self.unmatched.remove(&id) {
            Some((earlier_side, earlier)) => {
                self.unmatched_bytes -= earlier.as_bytes().len();
                if earlier_side == side || earlier != *document {
                    self.differing.push(id);
                }
            }
            None => {
                self.unmatched_bytes += document.as_bytes().len();
                // A copy, so as not to keep the whole batch alive.
                self.unmatched.insert(id, (side, document.doc().to_document()));
            }
        }
    }

    pub fn bytes(&self) -> usize {
        const PER_ENTRY: usize = 128;
        self.unmatched_bytes + (self.unmatched.len() + self.differing.len()) * PER_ENTRY
    }

    /// Every `{_id}` that differs or has been seen in one stream only, so far.
    pub fn take_suspects(&mut self) -> Vec<Document> {
        self.unmatched_bytes = 0;
        self.differing.drain(..).chain(self.unmatched.drain().map(|(id, _)| id)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use shardgate_protocol::doc;

    use super::*;

    fn stream() -> impl Strategy<Value = Vec<(i32, i32)>> {
        prop::collection::btree_map(0..12, 0..2, 0..12).prop_map(Vec::from_iter).prop_shuffle()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_suspects_are_the_differences(streams in [stream(), stream()], batch in 1..5usize, flush: bool) {
            let (mut diff, mut suspects) = (Diff::default(), Vec::new());
            let mut batches = streams.each_ref().map(|stream| stream.chunks(batch));
            let mut ended = [false; 2];
            while ended != [true; 2] {
                for side in 0..2 {
                    if diff.queues[side].is_empty() {
                        let next = batches[side].next();
                        ended[side] = next.is_none();
                        let documents = next.unwrap_or_default().iter();
                        diff.queues[side].extend(documents.map(|(id, v)| doc! { "_id" => id, "v" => v }));
                    }
                }
                diff.advance(ended);
                if flush || ended == [true; 2] {
                    suspects.extend(diff.take_suspects());
                }
            }
            let found: BTreeSet<i32> = suspects.iter().map(|id| id.get_i64("_id").unwrap() as i32).collect();
            let [a, b] = streams.map(BTreeMap::from_iter);
            let different: BTreeSet<i32> = (0..12).filter(|id| a.get(id) != b.get(id)).collect();
            let as_expected = if flush { found.is_superset(&different) } else { found == different };
            prop_assert!(as_expected, "{:?} against {:?}", found, different);
        }
    }
}
