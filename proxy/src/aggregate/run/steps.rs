//! Each step of a plan as a stream.

use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Code, Document, Error, MAX_DOCUMENT_BYTES, Result};

use super::streams::{Chunks, chain, deferred, flat_map, read_up_to};
use super::{Gathered, Run, join, totals};
use crate::aggregate::plan::Step;
use crate::cursor::{self, BoxStream};

/// How much goes to a `mongod` at a time for stages that look at one document at a time.
pub(super) const CHUNK_BYTES: usize = 2 << 20;

impl Run {
    /// Stages that need no particular shard run on `merger`. Nothing runs until the result is read.
    pub fn apply(&self, input: BoxStream, steps: Vec<Step>, merger: &ShardName) -> BoxStream {
        steps.into_iter().fold(input, |input, step| self.clone().step(input, step, merger.clone()))
    }

    fn step(self, input: BoxStream, step: Step, merger: ShardName) -> BoxStream {
        match step {
            Step::Window(window) => cursor::window(input, window.skip, window.limit),
            Step::Total => deferred(async move {
                Ok(Box::new(totals::add_counts(&cursor::collect(input).await?)) as BoxStream)
            }),
            Step::CheckTotals(sums) => totals::check(input, sums),
            Step::Each { stages, host } => flat_map(Chunks::new(input, CHUNK_BYTES), move |rows| {
                let request = if host.is_some() { &self.settings.reader } else { &self.settings.evaluator };
                let (request, ticket) = (request.clone(), self.ticket().clone());
                let (shard, command) =
                    (host.as_ref().unwrap_or(&merger).clone(), self.over(&rows, &stages).finish());
                Box::pin(async move { cursor::open(&request, &ticket, &shard, command).await })
            }),
            Step::Whole { stages } => deferred(async move {
                Gathered::new(&self, input, &merger, &stages).await?.read(&self, &stages).await
            }),
            Step::Join(spec) => join::stream(self, spec, input, merger),
            Step::Union(query) => chain(input, Some(deferred(self.open(query, None)))),
            Step::Facet(facets) => deferred(async move {
                let document = self.facets(input, facets, &merger).await?;
                Ok(Box::new(vec![document]) as BoxStream)
            }),
        }
    }

    async fn facets(
        &self,
        input: BoxStream,
        facets: Vec<(String, Vec<Step>)>,
        merger: &ShardName,
    ) -> Result<Document> {
        let input = Gathered::new(self, input, merger, &[]).await?;
        let mut output = Builder::new();
        for (name, steps) in facets {
            let stream = self.apply(input.read(self, &[]).await?, steps, merger);
            let (documents, rest) = read_up_to(stream, 4 * MAX_DOCUMENT_BYTES).await?;
            if rest.is_some() || output.put(name, documents).size() > MAX_DOCUMENT_BYTES {
                let message = "the document that this $facet makes across shards would pass 16 MB";
                return Err(Error::new(Code::BSON_OBJECT_TOO_LARGE, message));
            }
        }
        Ok(output.finish())
    }
}
