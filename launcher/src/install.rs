//! Programs such as `mongod`: from PATH, else from the cache, else installed there from conda-forge.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// Installed when PATH has no `mongod` and no version is asked for.
const DEFAULT_MONGODB_VERSION: &str = "8.0";

const INSTALLERS: [&str; 3] = ["micromamba", "mamba", "conda"];

/// Finds `mongod` or `mongos`. With a `version` such as "7.0", one on PATH counts only if it matches.
pub fn server_program(program: &str, version: Option<&str>) -> Result<PathBuf> {
    if let Ok(path) = which::which(program)
        && version.is_none_or(|wanted| reports_version(&path, wanted))
    {
        return Ok(path);
    }
    from_conda_forge("mongodb", version.unwrap_or(DEFAULT_MONGODB_VERSION), program)
}

/// Finds `program` on PATH, else in conda-forge's `package`.
pub fn find_program(package: &str, version: &str, program: &str) -> Result<PathBuf> {
    which::which(program).or_else(|_| from_conda_forge(package, version, program))
}

/// `$XDG_CACHE_HOME/shardgate`, by default `~/.cache/shardgate`.
fn cache_dir() -> Result<PathBuf> {
    let xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = xdg.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(base.context("there is no home directory to install into; set XDG_CACHE_HOME")?.join("shardgate"))
}

/// The cache directory `name`, which `install` creates unless an earlier call saw it succeed.
/// Processes take turns, and an interrupted installation starts afresh.
pub fn install_once(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache_dir()?;
    let (dir, unfinished) = (cache.join(name), cache.join(format!("{name}.unfinished")));
    let installed = || dir.is_dir() && !unfinished.exists();
    if installed() {
        return Ok(dir);
    }
    fs::create_dir_all(&cache).with_context(|| format!("creating {}", cache.display()))?;
    let turn = File::create(cache.join(format!("{name}.lock")))?;
    turn.lock()?;
    if !installed() {
        File::create(&unfinished)?;
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        install(&dir)?;
        fs::remove_file(&unfinished)?;
    }
    Ok(dir)
}

/// `program` from conda-forge's `package`, whatever PATH has.
pub fn from_conda_forge(package: &str, version: &str, program: &str) -> Result<PathBuf> {
    ensure!(is_version(version), "{version:?} is not a version; write one such as {DEFAULT_MONGODB_VERSION}");
    let dir = install_once(&format!("{package}-{version}"), |dir| {
        let Some(installer) = INSTALLERS.into_iter().find(|name| which::which(name).is_ok()) else {
            bail!(
                "{program} is not on PATH, and neither is micromamba, mamba or conda, which could install it.\n\
                 Install {package} {version} so that {program} is on PATH, or install micromamba \
                 (https://mamba.readthedocs.io), and try again."
            );
        };
        eprintln!("Installing {package} {version} from conda-forge into {}", dir.display());
        let status = Command::new(installer)
            .args([
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel",
                "conda-forge",
                "--prefix",
            ])
            .arg(dir)
            .arg(format!("{package}={version}"))
            .stdin(Stdio::null())
            .stdout(std::io::stderr())
            .status()
            .with_context(|| format!("running {installer}"))?;
        ensure!(status.success(), "{installer} could not install {package} {version} from conda-forge");
        Ok(())
    })?;
    let path = dir.join("bin").join(program);
    ensure!(path.is_file(), "{} is missing; remove {} to install it again", path.display(), dir.display());
    Ok(path)
}

fn is_version(text: &str) -> bool {
    text.split('.').all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

fn reports_version(program: &Path, wanted: &str) -> bool {
    let output = Command::new(program).arg("--version").output();
    output.is_ok_and(|output| banner_matches(&String::from_utf8_lossy(&output.stdout), wanted))
}

/// Whether output such as "db version v8.0.23" names `wanted` or a release of it.
fn banner_matches(banner: &str, wanted: &str) -> bool {
    let version = banner.split_once("version v").and_then(|(_, rest)| rest.split_whitespace().next());
    version.is_some_and(|version| format!("{version}.").starts_with(&format!("{wanted}.")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_matches_by_whole_components() {
        let banner = "db version v8.0.23\nBuild Info: {}";
        assert!(["8", "8.0", "8.0.23"].iter().all(|wanted| banner_matches(banner, wanted)));
        assert!(!["8.0.2", "8.3", "7.0"].iter().any(|wanted| banner_matches(banner, wanted)));
    }

    #[test]
    fn a_version_cannot_name_another_directory() {
        assert!(is_version("8.0"));
        assert!(!["", "..", "8.0/../x", "latest"].into_iter().any(is_version));
    }
}
