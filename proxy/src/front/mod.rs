//! The front end: clients' connections, from the handshake to each command's handler.

mod clients;
mod connection;
mod dispatch;
mod hello;
mod socket;

use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};

pub(crate) use clients::{Client, Clients};
pub(crate) use hello::{COMMANDS, SESSION_MINUTES, oldest_shard};

use crate::Proxy;
use crate::metrics::Limit;
use socket::{Socket, Transport};

const KEEPALIVE: Duration = Duration::from_secs(120);
/// How many connections past the limit are kept for long enough to tell them why.
const BEING_REFUSED: usize = 256;
/// A draining proxy stops once its clients have been quiet for this long.
const QUIET: Duration = Duration::from_millis(500);
/// The same, while they have cursors or transactions that no other proxy can continue.
const QUIET_WITH_STATE: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// Serves clients until the proxy has drained. Their connections close with this future.
pub(crate) async fn serve(proxy: &Arc<Proxy>, listener: &TcpListener) {
    let stop = async {
        drained(proxy).await;
        // Any later, and a request that was cut off would pass for one that has ended.
        crate::index::publish_everywhere(proxy).await;
    };
    tokio::select! {
        () = accept(proxy, listener) => {}
        () = stop => {}
    }
}

async fn accept(proxy: &Arc<Proxy>, listener: &TcpListener) {
    let mut connections = JoinSet::new();
    let limit = proxy.options.limits.connections;
    loop {
        let accepted = tokio::select! {
            biased;
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok(_) if connections.len() >= limit + BEING_REFUSED => {
                drop(proxy.metrics.refuse(Limit::Connections, limit))
            }
            Ok((stream, peer)) => {
                let proxy = proxy.clone();
                connections.spawn(async move {
                    if let Err(error) = converse(&proxy, stream).await {
                        debug!(%peer, %error, "closed a client's connection");
                    }
                });
            }
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(LOOK_EVERY).await;
            }
        }
    }
}

async fn converse(proxy: &Arc<Proxy>, stream: TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    let seat = Clients::seat(proxy, stream.peer_addr()?, stream.local_addr()?);
    let transport: Box<dyn Transport> = match &proxy.options.tls {
        Some(tls) => {
            let handshake = Box::pin(TlsAcceptor::from(tls.server_config()).accept(stream));
            Box::new(timeout(proxy.options.limits.login_time, handshake).await??)
        }
        None => Box::new(stream),
    };
    let mut socket = Socket::new(proxy, transport);
    match &seat {
        Ok(seat) => connection::serve(proxy, &seat.client, &mut socket).await,
        Err(full) => Box::pin(connection::refuse(&mut socket, full)).await,
    }
}

/// While a proxy drains, `hello` fails, so drivers turn to another and the requests here die down.
async fn drained(proxy: &Proxy) {
    proxy.draining.cancelled().await;
    proxy.options.ready.send_replace(false);
    let quiet = async {
        let (mut served, mut since) = (proxy.clients.served(), Instant::now());
        while proxy.clients.count() > 0 {
            sleep(LOOK_EVERY).await;
            if proxy.clients.served() != served || proxy.clients.working() > 0 {
                (served, since) = (proxy.clients.served(), Instant::now());
            }
            let stateless = proxy.cursors.is_empty() && proxy.metrics.transactions.get() == 0;
            if since.elapsed() >= if stateless { QUIET } else { QUIET_WITH_STATE } {
                return;
            }
        }
    };
    if timeout(proxy.options.drain, quiet).await.is_err() {
        warn!(connections = proxy.clients.count(), "stopping while clients still send requests");
    }
}
