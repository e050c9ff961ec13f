//! What a long-running command needs from the operating system: signals, threads, sockets.

use std::io::{self, Write};
use std::net::SocketAddr;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

/// Cancelled by SIGTERM or Ctrl-C. A second one ends the process at once.
pub fn stop_on_signal() -> Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if stopping.is_cancelled() {
                warn!("stopping without waiting");
                std::process::exit(130);
            }
            info!("stopping");
            stopping.cancel();
        }
    });
    Ok(stop)
}

/// With one thread, the caller's own runs the tasks and nothing is handed between threads.
pub fn runtime(name: &str, threads: usize) -> io::Result<Runtime> {
    let mut builder = if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(threads).thread_name(name).enable_all().build()
}

/// Lets the process open as many sockets as the system allows.
pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::RLIMIT_NOFILE);
    if let Err(error) = limit.and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most)) {
        debug!(%error, "could not raise the open-file limit");
    }
}

/// Binds the address that `flag` gave, with a backlog that takes a storm of connections.
pub async fn listen(flag: &str, address: &str) -> Result<TcpListener> {
    let bind = async {
        let resolved = lookup_host(address).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let socket = if resolved.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(resolved)?;
        socket.listen(4096)
    };
    bind.await.with_context(|| format!("cannot listen on {address}; give {flag} another host:port"))
}

/// Where a client on this machine reaches a listener.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip([127, 0, 0, 1].into());
    }
    address
}

/// Prints for a person. A reader that has gone away is no reason to stop.
pub fn say(text: &str) {
    let _ = writeln!(io::stdout(), "{text}");
}
