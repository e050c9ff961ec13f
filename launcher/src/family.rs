//! Children that end with this process, however it ends.
//!
//! They share one process group. A small shell outside it waits for the end of a pipe that only this
//! process holds, which the kernel closes even after `kill -9`, and then signals the group.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// What becomes of the children that are left when this process ends.
pub enum Orphans<'a> {
    /// They are asked to shut down cleanly.
    Terminate,
    /// They are killed, and the directory is removed.
    KillAndRemove(&'a Path),
}

pub struct Family {
    /// Keeps the group in being while it has no other member.
    anchor: Child,
    watcher: Child,
}

// A killed process may still create a file while the directory is being removed, hence the retries.
const WATCHER: &str = r#"
trap '' HUP INT TERM
read -r _
kill -s "$1" -- "-$2"
[ -z "$3" ] || for _ in 1 2 3 4 5; do sleep 0.2; rm -rf -- "$3" && break; done
"#;

impl Family {
    pub fn new(orphans: Orphans<'_>) -> io::Result<Family> {
        let shell = |script: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script, "shardgate-watcher"]).process_group(0);
            shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            shell
        };
        let (signal, dir) = match orphans {
            Orphans::Terminate => ("TERM", Path::new("")),
            Orphans::KillAndRemove(dir) => ("KILL", dir),
        };
        let anchor = shell("read -r _").spawn()?;
        let watcher = shell(WATCHER).arg(signal).arg(anchor.id().to_string()).arg(dir).spawn()?;
        Ok(Family { anchor, watcher })
    }

    /// Makes `command` start in the family. A terminal's Ctrl-C does not reach it there.
    pub fn adopt<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.process_group(self.anchor.id() as i32).stdin(Stdio::null())
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        // Waiting closes the pipes, which is all that either needs to finish.
        let _ = self.watcher.wait();
        let _ = self.anchor.wait();
    }
}
