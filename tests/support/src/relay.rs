//! A TCP relay that stands for a network which can fail.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::free_address;
use crate::shared::BACKGROUND;

#[derive(Clone, Copy, Default)]
struct Link {
    /// Connections made before the latest cut close.
    cuts: u64,
    refusing: bool,
    holding_requests: bool,
    holding_replies: bool,
}

pub struct Relay {
    address: String,
    link: watch::Sender<Link>,
    task: JoinHandle<()>,
}

impl Relay {
    pub fn start(target: &str) -> Relay {
        let address = free_address();
        let listener = std::net::TcpListener::bind(&address).expect("a claimed port");
        listener.set_nonblocking(true).expect("a socket option");
        let (link, watcher) = watch::channel(Link::default());
        Relay { address, link, task: BACKGROUND.spawn(accept(listener, target.into(), watcher)) }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Closes the open connections. New ones get through.
    pub fn drop_connections(&self) {
        self.link.send_modify(|link| link.cuts += 1);
    }

    /// Closes the open connections, and new ones until [`Relay::mend`].
    pub fn cut(&self) {
        self.link.send_modify(|link| (link.cuts, link.refusing) = (link.cuts + 1, true));
    }

    /// Delivers nothing either way and closes nothing, as when a host has vanished.
    pub fn stall(&self) {
        self.link.send_modify(|link| (link.holding_requests, link.holding_replies) = (true, true));
    }

    /// Delivers requests but holds back replies.
    pub fn hold_replies(&self) {
        self.link.send_modify(|link| link.holding_replies = true);
    }

    /// Ends any fault, and delivers what was held back.
    pub fn mend(&self) {
        self.link.send_modify(|link| *link = Link { cuts: link.cuts, ..Link::default() });
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(listener: std::net::TcpListener, target: String, link: watch::Receiver<Link>) {
    let listener = TcpListener::from_std(listener).expect("inside a runtime");
    let mut connections = JoinSet::new();
    loop {
        let Ok((client, _)) = listener.accept().await else { continue };
        while connections.try_join_next().is_some() {}
        let now = *link.borrow();
        if !now.refusing {
            connections.spawn(carry(client, target.clone(), link.clone(), now.cuts));
        }
    }
}

async fn carry(
    mut client: TcpStream,
    target: String,
    mut link: watch::Receiver<Link>,
    cuts: u64,
) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let requests = copy(from_client, to_server, link.clone(), |link| link.holding_requests);
    let replies = copy(from_server, to_client, link.clone(), |link| link.holding_replies);
    tokio::select! {
        biased;
        _ = link.wait_for(|link| link.cuts != cuts) => Ok(()),
        ended = requests => ended,
        ended = replies => ended,
    }
}

async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut link: watch::Receiver<Link>,
    held: fn(&Link) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let read = from.read(&mut buffer).await;
        link.wait_for(|link| !held(link)).await.map_err(io::Error::other)?;
        match read? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length]).await?,
        }
    }
}
