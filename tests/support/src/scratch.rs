//! What belongs to this test process alone: its children, its temporary files, its names and seeds.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use shardgate_launcher::{Family, Orphans};

static SCRATCH: LazyLock<(PathBuf, Family)> = LazyLock::new(|| {
    let dir = tempfile::Builder::new().prefix("shardgate-test-").tempdir().expect("a temporary directory");
    let family = Family::new(Orphans::KillAndRemove(dir.path())).expect("sh starts");
    (dir.keep(), family)
});

/// A command whose process ends with this one.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    SCRATCH.1.adopt(&mut command);
    command
}

/// A new empty directory that is removed when this process ends.
pub fn scratch_dir(prefix: &str) -> PathBuf {
    let dir = SCRATCH.0.join(unique_name(prefix));
    std::fs::create_dir(&dir).expect("a scratch directory");
    dir
}

/// A name that no other call in this process returns, fit for a database.
pub fn unique_name(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}_{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A random seed, or `SHARDGATE_TEST_SEED`. Printed, so that a failing test shows it.
pub fn seed() -> u64 {
    let seed = size_from_env("SHARDGATE_TEST_SEED", rand::random::<u32>().into());
    println!("to repeat this run: SHARDGATE_TEST_SEED={seed}");
    seed
}

/// The number in the environment variable `name`, or `default`.
pub fn size_from_env(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}
