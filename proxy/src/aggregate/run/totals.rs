//! Adding up the shards' totals.

use futures::future::BoxFuture;
use shardgate_protocol::{Builder, Code, Document, Error, Kind, Result, Value};

use crate::cursor::{Batch, BoxStream, Stream};

/// Never reaches a client: the pipeline is run again with precise totals.
pub(super) const INEXACT: Code = Code(-1);

/// One document with the sum of each field but `_id`, or none if no shard gave one.
pub(super) fn add_counts(rows: &[Document]) -> Vec<Document> {
    let Some(first) = rows.first() else { return Vec::new() };
    let mut sums = Builder::new();
    for field in first.iter() {
        let sum: i64 = rows.iter().filter_map(|row| row.get_i64(field.key())).fold(0, i64::saturating_add);
        match i32::try_from(sum) {
            _ if field.key() == "_id" => sums.copy(field),
            Ok(small) => sums.put(field.name, small),
            Err(_) => sums.put(field.name, sum),
        };
    }
    vec![sums.finish()]
}

/// Passes the rows on, or fails with [`INEXACT`].
pub(super) fn check(input: BoxStream, sums: Vec<String>) -> BoxStream {
    Box::new(Check { input, sums: sums.into_iter().map(|sum| (sum, Seen::default())).collect() })
}

struct Check {
    input: BoxStream,
    sums: Vec<(String, Seen)>,
}

#[derive(Default)]
struct Seen {
    double: bool,
    past_32_bits: bool,
    negative: bool,
    positive: bool,
}

impl Seen {
    fn add(&mut self, total: Value<'_>) {
        self.double |= total.kind() == Kind::Double;
        if let (Kind::Int32 | Kind::Int64, Some(whole)) = (total.kind(), total.as_i64()) {
            self.past_32_bits |= i32::try_from(whole).is_err();
            self.negative |= whole < 0;
            self.positive |= whole > 0;
        }
    }

    /// A double has been rounded. A total past 32 bits hides whether its terms were, which decides
    /// the result's type if other totals bring it back within them.
    fn is_exact(&self) -> bool {
        !(self.double || (self.past_32_bits && self.negative && self.positive))
    }
}

impl Stream for Check {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let batch = self.input.next(want).await?;
            for (sum, seen) in &mut self.sums {
                batch.documents.iter().filter_map(|row| row.get_path(sum)).for_each(|total| seen.add(total));
                if !seen.is_exact() {
                    return Err(Error::new(INEXACT, "a shard's total was rounded"));
                }
            }
            Ok(batch)
        })
    }
}
