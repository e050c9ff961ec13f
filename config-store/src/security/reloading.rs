//! A value built from files, and built again when they change.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardgate_protocol::Result;
use tracing::{info, warn};

use crate::errors::at_path;

const CHECK_EVERY: Duration = Duration::from_secs(1);

type Build<T> = Box<dyn Fn(&[Vec<u8>]) -> Result<T> + Send + Sync>;

pub(super) struct Reloading<T> {
    paths: Vec<PathBuf>,
    build: Build<T>,
    current: Mutex<Current<T>>,
}

struct Current<T> {
    value: T,
    /// What the files held when last read, usable or not, so that a bad one is reported once.
    seen: Result<Vec<Vec<u8>>>,
    checked: Instant,
}

impl<T: Clone> Reloading<T> {
    /// `build` is given the contents of `paths`, in order.
    pub fn new(
        paths: Vec<PathBuf>,
        build: impl Fn(&[Vec<u8>]) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Reloading<T>> {
        let contents = read(&paths)?;
        let current = Current { value: build(&contents)?, seen: Ok(contents), checked: Instant::now() };
        Ok(Reloading { paths, build: Box::new(build), current: Mutex::new(current) })
    }

    /// Files that can't be used, as when only one of a pair has been replaced, leave the old value.
    pub fn get(&self) -> T {
        let mut current = self.current.lock();
        if current.checked.elapsed() >= CHECK_EVERY {
            current.checked = Instant::now();
            let contents = read(&self.paths);
            if contents != current.seen {
                match contents.clone().and_then(|contents| (self.build)(&contents)) {
                    Ok(value) => {
                        info!(file = %self.paths[0].display(), "reloaded");
                        current.value = value;
                    }
                    Err(error) => warn!(%error, "keeping the certificates or keys loaded earlier"),
                }
                current.seen = contents;
            }
        }
        current.value.clone()
    }
}

fn read(paths: &[PathBuf]) -> Result<Vec<Vec<u8>>> {
    paths.iter().map(|path| fs::read(path).map_err(|error| at_path(path, error))).collect()
}
