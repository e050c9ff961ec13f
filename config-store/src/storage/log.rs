//! Raft's log. It is read from memory, and one thread writes it to disk in order, so that waiting
//! for the disk delays neither heartbeats nor replication, and concurrent proposals share a flush.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::{Arc, mpsc};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;
use prometheus::Histogram;
use tokio::sync::oneshot;

use super::disk::{Contents, Disk, Edit, Identity};
use crate::raft::{Entry, LogId, Types, Vote, weight};

/// One replication request carries no more entries once it has this many bytes.
const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub(crate) struct Log {
    contents: Arc<Mutex<Contents>>,
    /// As long as the proposals in flight, which their connections bound.
    jobs: mpsc::Sender<Job>,
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

enum Job {
    Write(Edit, Done),
    Close(oneshot::Sender<()>),
}

impl Log {
    pub(super) fn start(disk: Disk, contents: Contents, flushes: Histogram) -> io::Result<Log> {
        let (jobs, queue) = mpsc::channel();
        std::thread::Builder::new().name("raft-log".into()).spawn(move || {
            let closer = write_jobs(&disk, &queue, &flushes);
            drop(disk);
            drop(closer);
        })?;
        Ok(Log { contents: Arc::new(Mutex::new(contents)), jobs })
    }

    pub async fn save_identity(&self, identity: Identity) -> io::Result<()> {
        self.write(Edit::Identity(identity)).await
    }

    /// Finishes the writes under way and unlocks the file.
    pub async fn close(&self) {
        let (closer, closed) = oneshot::channel();
        if self.jobs.send(Job::Close(closer)).is_ok() {
            closed.await.ok();
        }
    }

    fn submit(&self, edit: Edit, done: Done) -> io::Result<()> {
        self.jobs.send(Job::Write(edit, done)).map_err(|_| closed())
    }

    async fn write(&self, edit: Edit) -> io::Result<()> {
        let (done, written) = oneshot::channel();
        self.submit(edit, Box::new(|result| drop(done.send(result))))?;
        written.await.map_err(|_| closed())?
    }
}

fn closed() -> io::Error {
    io::Error::other("the log is closed")
}

/// Ends at the first failure, since a later write would leave a hole in the log.
fn write_jobs(disk: &Disk, queue: &mpsc::Receiver<Job>, flushes: &Histogram) -> Option<oneshot::Sender<()>> {
    loop {
        let (mut batch, mut closer) = (Vec::new(), None);
        for job in std::iter::once(queue.recv().ok()?).chain(queue.try_iter()) {
            match job {
                Job::Write(edit, done) => batch.push((edit, done)),
                Job::Close(sender) => closer = Some(sender),
            }
        }
        let result = flushes.observe_closure_duration(|| disk.write(batch.iter().map(|(edit, _)| edit)));
        for (_, done) in batch {
            done(result.as_ref().copied().map_err(|error| io::Error::other(error.to_string())));
        }
        if closer.is_some() || result.is_err() {
            return closer;
        }
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let contents = self.contents.lock();
        let from_start = contents.entries.range((range.start_bound(), std::ops::Bound::Unbounded));
        Ok(from_start
            .take_while(|(index, _)| range.contains(index))
            .map(|(_, entry)| entry.clone())
            .collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        let mut bytes = 0;
        entries.retain(|entry| {
            let fits = bytes < BATCH_BYTES;
            bytes += weight(entry);
            fits
        });
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.contents.lock().vote)
    }
}

// The commit index isn't saved: only a leader serves, and only once it has applied its whole log.
impl RaftLogStorage<Types> for Log {
    type LogReader = Log;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let contents = self.contents.lock();
        let last = contents.entries.last_key_value().map(|(_, entry)| entry.log_id);
        Ok(LogState { last_purged_log_id: contents.purged, last_log_id: last.or(contents.purged) })
    }

    async fn get_log_reader(&mut self) -> Log {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write(Edit::Vote(*vote)).await?;
        self.contents.lock().vote = Some(*vote);
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries: Vec<Entry> = entries.into_iter().collect();
        self.contents.lock().entries.extend(entries.iter().map(|entry| (entry.log_id.index, entry.clone())));
        self.submit(Edit::Append(entries), Box::new(|result| flushed.io_completed(result)))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let first = last.map_or(0, |last| last.index + 1);
        self.contents.lock().entries.split_off(&first);
        self.write(Edit::Truncate(first)).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let mut contents = self.contents.lock();
        contents.entries = contents.entries.split_off(&(last.index + 1));
        contents.purged = Some(last);
        // Nothing depends on a purge being durable, and the next write reports a failed disk.
        self.submit(Edit::Purge(last), Box::new(drop))
    }
}
