//! Ports that stay ours while a server is down for a restart.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::sync::{Mutex, PoisonError};

/// A loopback `host:port` that no other caller, in any process, is given while this process lives.
///
/// # Panics
/// If loopback has no port to give.
pub fn free_address() -> String {
    static CLAIMS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    // Below the ports that the kernel hands out, and below MongoDB's own.
    let mut candidates = (0..10_000).map(|_| (Ipv4Addr::LOCALHOST, rand::random_range(10_000..27_000)));
    let claimed = candidates.find_map(|address| {
        // The UDP port of the same number serves as a lock that the kernel releases.
        let claim = UdpSocket::bind(address).ok()?;
        TcpListener::bind(address).ok()?;
        CLAIMS.lock().unwrap_or_else(PoisonError::into_inner).push(claim);
        Some(format!("{}:{}", address.0, address.1))
    });
    claimed.expect("no port on 127.0.0.1 could be bound")
}
