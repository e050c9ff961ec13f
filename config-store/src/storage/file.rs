//! Files that are private to their owner, replaced atomically, and checked when read.
//!
//! A sealed file is a line naming its kind, the format as a big-endian `u32`, the body's SHA-256
//! and the body.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::catalog::FORMAT;

pub(crate) struct Sealed(&'static str);
pub(crate) const SNAPSHOT: Sealed = Sealed("Shardgate snapshot\n");
pub(crate) const BACKUP: Sealed = Sealed("Shardgate backup\n");

impl Sealed {
    pub fn write(&self, path: &Path, body: &[u8]) -> io::Result<()> {
        replace(path, &[self.0.as_bytes(), &FORMAT.to_be_bytes(), &Sha256::digest(body), body])
    }

    pub fn read(&self, path: &Path) -> io::Result<Bytes> {
        if !self.starts(path)? {
            return Err(io::Error::other(format!("not a {}", self.0.trim_end())));
        }
        let damaged = || io::Error::other("the file is damaged or incomplete");
        let whole = Bytes::from(fs::read(path)?);
        let rest = whole.get(self.0.len()..).ok_or_else(damaged)?;
        let (format, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
        check_format(u32::from_be_bytes(*format))?;
        let (digest, body) = rest.split_first_chunk::<32>().ok_or_else(damaged)?;
        if Sha256::digest(body)[..] != digest[..] {
            return Err(damaged());
        }
        Ok(whole.slice_ref(body))
    }

    /// Whether the file claims to be of this kind.
    pub fn starts(&self, path: &Path) -> io::Result<bool> {
        let mut start = Vec::new();
        File::open(path)?.take(self.0.len() as u64).read_to_end(&mut start)?;
        Ok(start == self.0.as_bytes())
    }
}

pub(crate) fn check_format(format: u32) -> io::Result<()> {
    if format > FORMAT {
        return Err(io::Error::other(format!(
            "written in format {format} by a newer Shardgate; this one reads formats up to {FORMAT}"
        )));
    }
    Ok(())
}

pub(crate) fn create_private_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    sync_parent(dir)
}

pub(crate) fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

pub(crate) fn replace(path: &Path, parts: &[&[u8]]) -> io::Result<()> {
    let partial = path.with_added_extension("partial");
    remove(&partial)?;
    let mut file = private().create_new(true).open(&partial)?;
    parts.iter().try_for_each(|part| file.write_all(part))?;
    file.sync_all()?;
    fs::rename(&partial, path)?;
    sync_parent(path)
}

/// Succeeds if the file is already gone.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Makes the file's name durable.
pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    std::path::absolute(path)?.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}
