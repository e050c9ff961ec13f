//! Ports that stay ours while a server is down for a restart.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};

use parking_lot::Mutex;

/// A loopback `host:port` that no other test process will be given while this one lives.
pub fn free_address() -> String {
    static CLAIMS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    loop {
        // Below the ports that the kernel hands out, and below MongoDB's own.
        let address = (Ipv4Addr::LOCALHOST, rand::random_range(10_000..27_000));
        // The UDP port of the same number serves as a lock that the kernel releases.
        if let Ok(claim) = UdpSocket::bind(address)
            && TcpListener::bind(address).is_ok()
        {
            CLAIMS.lock().push(claim);
            return format!("{}:{}", address.0, address.1);
        }
    }
}
