//! A cursor's remaining documents on disk, so that it no longer holds up a move.

use std::sync::Arc;

use bytes::BytesMut;
use futures::future::BoxFuture;
use shardgate_protocol::{Code, Document, Error, Result};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use super::{Batch, BoxStream, Stream};
use crate::Proxy;

const READ_BYTES: usize = 1 << 20;

/// Reads `stream` to its end, into a file that has no name and that only this process can read.
pub(crate) async fn drain(proxy: &Arc<Proxy>, mut stream: BoxStream) -> Result<BoxStream> {
    let file = tempfile::tempfile_in(&proxy.options.spool_dir).map_err(failed)?;
    let mut spool =
        Spool { proxy: proxy.clone(), file: file.into(), bytes: 0, unread: 0, buffer: BytesMut::new() };
    loop {
        let Batch { documents, last } = stream.next(None).await?;
        let bytes = documents.iter().map(Document::as_bytes).collect::<Vec<_>>().concat();
        spool.bytes += bytes.len();
        proxy.metrics.spooled_bytes.add(bytes.len() as i64);
        let limit = proxy.options.limits.spool_bytes;
        if proxy.metrics.spooled_bytes.get() as u64 > limit {
            return Err(Error::new(
                Code::CURSOR_KILLED,
                format!("its documents pass the spool's limit of {limit} bytes"),
            ));
        }
        spool.file.write_all(&bytes).await.map_err(failed)?;
        if last {
            spool.file.flush().await.map_err(failed)?;
            spool.file.rewind().await.map_err(failed)?;
            spool.unread = spool.bytes;
            return Ok(Box::new(spool));
        }
    }
}

struct Spool {
    proxy: Arc<Proxy>,
    file: File,
    bytes: usize,
    unread: usize,
    buffer: BytesMut,
}

impl Stream for Spool {
    fn next(&mut self, _: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let (kept, more) = (self.buffer.len(), self.unread.min(READ_BYTES));
            self.buffer.resize(kept + more, 0);
            self.file.read_exact(&mut self.buffer[kept..]).await.map_err(failed)?;
            self.unread -= more;
            let mut documents = Vec::new();
            while let Some(length) = self.buffer.first_chunk().map(|word| u32::from_le_bytes(*word) as usize)
                && length <= self.buffer.len()
            {
                documents.push(Document::from_bytes(self.buffer.split_to(length))?);
            }
            Ok(Batch { documents, last: self.unread == 0 })
        })
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.proxy.metrics.spooled_bytes.sub(self.bytes as i64);
    }
}

fn failed(error: std::io::Error) -> Error {
    Error::new(Code::CURSOR_KILLED, format!("the spool file failed: {error}"))
}
