//! What a process has used, from Linux's `/proc`.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::{SysconfVar, sysconf};

/// In user mode and in the kernel, over all their threads.
pub fn cpu_time(processes: &[u32]) -> Result<Duration> {
    let mut ticks = 0;
    for &process in processes {
        ticks += stat(process, 14)? + stat(process, 15)?;
    }
    Ok(Duration::from_secs_f64(ticks as f64 / setting(SysconfVar::CLK_TCK)? as f64))
}

pub fn resident_bytes(process: u32) -> Result<u64> {
    Ok(stat(process, 24)? * setting(SysconfVar::PAGE_SIZE)?)
}

/// A field as proc_pid_stat(5) numbers them.
fn stat(process: u32, field: usize) -> Result<u64> {
    let path = format!("/proc/{process}/stat");
    let line = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    // The second field is a name in brackets, which may hold spaces.
    let from_third = line.rsplit(") ").next().unwrap_or_default();
    Ok(from_third.split(' ').nth(field - 3).with_context(|| format!("{path} is too short"))?.parse()?)
}

fn setting(name: SysconfVar) -> Result<u64> {
    Ok(sysconf(name)?.with_context(|| format!("{name:?} is unknown"))?.try_into()?)
}
