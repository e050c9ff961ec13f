//! The `--dir` of `serve` and `dev`: private, and open in one process at a time.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct StateDir {
    path: PathBuf,
    /// Locked for as long as this lives.
    handle: File,
}

impl StateDir {
    pub fn open(path: &Path) -> Result<StateDir> {
        let opened =
            DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path));
        let handle = opened.with_context(|| format!("cannot use {} as --dir", path.display()))?;
        match handle.try_lock() {
            Ok(()) => Ok(StateDir { path: path.canonicalize()?, handle }),
            Err(TryLockError::WouldBlock) => bail!("another Shardgate process is using {}", path.display()),
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {}", path.display())),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The JSON file `name`, if there is one.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        let read = || match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
            bytes => Ok(Some(serde_json::from_slice(&bytes?)?)),
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Replaces the JSON file `name`, wholly or not at all.
    pub fn save(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let (path, draft) = (self.path.join(name), self.path.join(format!("{name}.new")));
        let write = || {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(value)?)?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            self.handle.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
