//! A child that can be killed, paused and started again, with its output in a log.

use std::cell::RefCell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Once;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::{eventually_ok, scratch_dir, size_from_env};

/// Killed when dropped.
pub struct Process {
    name: String,
    command: Mutex<Command>,
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    /// Starts a command made by [`command`](crate::command).
    pub fn start(name: &str, mut command: Command) -> Process {
        let log = scratch_dir(name).join("log");
        let file = File::options().create(true).append(true).open(&log).expect("a log file");
        command.stdout(file.try_clone().expect("a second handle")).stderr(file);
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?} did not start: {error}"));
        Process { name: name.into(), command: command.into(), child: child.into(), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// All that it has written, across restarts.
    pub fn log(&self) -> String {
        read_log(&self.log)
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().expect("our own child")
    }

    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    /// Does nothing once it has exited.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock();
        if matches!(child.try_wait(), Ok(None)) {
            kill(Pid::from_raw(child.id() as i32), signal).expect("our own child");
        }
    }

    /// `kill -9`. Returns once it is gone.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.child.lock().wait().expect("our own child");
    }

    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Sends SIGTERM and waits for the exit.
    pub async fn terminate(&self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.exited().await
    }

    pub async fn exited(&self) -> ExitStatus {
        let what = format!("{} exits", self.name);
        eventually_ok(&what, || async { self.exit_status().ok_or("it is running") }).await
    }

    /// Kills it if it is running and starts the same command, without waiting for it to serve.
    pub fn respawn(&self) {
        self.kill();
        *self.child.lock() = self.command.lock().spawn().expect("it started before");
    }

    /// Waits for `attempt` to succeed, and fails at once if the process exits first.
    pub async fn until<T, E: std::fmt::Debug, F: Future<Output = Result<T, E>>>(
        &self,
        what: &str,
        mut attempt: impl FnMut() -> F,
    ) -> T {
        eventually_ok(&format!("{} {what}", self.name), || {
            if let Some(status) = self.exit_status() {
                panic!("{} ended early ({status}):\n{}", self.name, tail(&self.log));
            }
            attempt()
        })
        .await
    }

    /// Shows the end of the log if the calling thread panics.
    pub fn show_log_on_failure(&self) {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let report_panic = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                for (name, log) in SHOWN.take() {
                    eprintln!("---- log of {name} ----\n{}", tail(&log));
                }
                report_panic(panic);
            }));
        });
        let entry = (self.name.clone(), self.log.clone());
        SHOWN.with_borrow_mut(|shown| {
            if !shown.contains(&entry) {
                shown.push(entry);
            }
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

thread_local! {
    static SHOWN: RefCell<Vec<(String, PathBuf)>> = const { RefCell::new(Vec::new()) };
}

fn read_log(log: &Path) -> String {
    String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into()
}

fn tail(log: &Path) -> String {
    let text = read_log(log);
    let lines: Vec<_> = text.lines().collect();
    let shown = size_from_env("SHARDGATE_TEST_LOG_LINES", 25) as usize;
    lines[lines.len().saturating_sub(shown)..].join("\n")
}
