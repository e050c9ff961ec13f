//! A catalog in a file, and starting a new group from one.

use std::fs;
use std::path::Path;

use shardgate_protocol::Result;

use crate::catalog::Catalog;
use crate::encoding::{decode, encode};
use crate::errors::{at_path, illegal};
use crate::storage::{self, file};

/// Writes a file that only its owner can read. It appears whole or not at all, and never replaces
/// anything but an earlier backup.
pub fn write(path: &Path, catalog: &Catalog) -> Result<()> {
    if path.exists() && !file::BACKUP.starts(path).map_err(|error| at_path(path, error))? {
        return Err(at_path(path, "exists and is not a Shardgate backup, so it is left alone"));
    }
    file::BACKUP.write(path, &encode(catalog)).map_err(|error| at_path(path, error))
}

pub fn read(path: &Path) -> Result<Catalog> {
    file::BACKUP.read(path).and_then(|body| decode(&body)).map_err(|error| at_path(path, error))
}

/// The latest catalog in the directory of a stopped node. It may end with changes that the node had
/// received and the group had not yet committed.
pub fn salvage(dir: &Path) -> Result<Catalog> {
    let state = storage::replay(dir)?;
    if !state.is_founded() {
        return Err(at_path(dir, "holds no catalog"));
    }
    Ok(Catalog::clone(&state.catalog))
}

/// Prepares an empty directory so that the group which its node forms starts with `catalog`.
pub fn restore(catalog: &Catalog, dir: &Path) -> Result<()> {
    file::create_private_dir(dir).map_err(|error| at_path(dir, error))?;
    if fs::read_dir(dir).map_err(|error| at_path(dir, error))?.next().is_some() {
        return Err(illegal(format!("{} is not empty; restore into a new directory", dir.display())));
    }
    write(&dir.join(storage::SEED), catalog)
}
