//! A server that belongs to a handle.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use parking_lot::Mutex;
use store_core::{Endpoint, Error, ErrorKind, Result};

use crate::server::{Linger, Server, listen};

#[derive(Debug)]
pub(crate) struct Host {
    server: Server,
    linger: Mutex<Linger>,
}

impl Host {
    pub(crate) fn new(server: Server, linger: Linger) -> Self {
        Self {
            server,
            linger: Mutex::new(linger),
        }
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.server.local_addr()
    }

    pub(crate) fn expect_no_more_ranks(&self) {
        self.linger.lock().world_size = None;
    }

    pub(crate) fn stop_accepting(&self) {
        self.expect_no_more_ranks();
        self.server.stop_accepting();
    }

    pub(crate) fn halt(&self) {
        self.server.halt();
    }

    pub(crate) fn begin_lingering(&self) {
        self.server.linger(*self.linger.lock());
    }

    pub(crate) async fn stopped(&self) {
        self.server.stopped().await;
    }
}

/// Listens where the peers of a handle that hosts `endpoint` will look for it.
pub(crate) fn listen_for(endpoint: &Endpoint, bind: Option<SocketAddr>) -> Result<TcpListener> {
    let listener = match bind {
        Some(address) => listen(address),
        None => listen_by_host(endpoint, listen),
    };
    listener.map_err(|cause| {
        let address = bind.map_or(endpoint.clone(), |address| {
            Endpoint::new(address.ip().to_string(), address.port())
        });
        let message = format!("cannot host a server on {address}");
        let error = match cause.kind() {
            io::ErrorKind::AddrInUse => {
                let hint = "to join a server that runs there, add serve=false";
                Error::new(ErrorKind::Io, format!("{message} ({hint})"))
                    .with_address_in_use(address.host(), address.port())
            }
            _ => Error::new(ErrorKind::Io, message),
        };
        error.with_source(cause)
    })
}

fn listen_by_host<L>(
    endpoint: &Endpoint,
    listen: impl Fn(SocketAddr) -> io::Result<L>,
) -> io::Result<L> {
    let listen_on = |ip: IpAddr| listen(SocketAddr::new(ip, endpoint.port()));
    let exact = match endpoint.host() {
        host if host.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
        host => host.parse().ok(),
    };
    match exact.map(listen_on) {
        Some(Err(cause)) if cause.kind() == io::ErrorKind::AddrNotAvailable => {}
        Some(outcome) => return outcome,
        // A machine's own name often resolves to loopback on that machine alone.
        None => {}
    }
    tracing::warn!(
        "hosting on all interfaces, because {:?} is not an IP address of this machine; set bind= \
         to choose one",
        endpoint.host()
    );
    match listen_on(Ipv6Addr::UNSPECIFIED.into()) {
        Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => {
            listen_on(Ipv4Addr::UNSPECIFIED.into())
        }
        outcome => outcome,
    }
}

/// The address at which a process reaches its own listener.
pub(crate) fn own_address(mut listening: SocketAddr) -> SocketAddr {
    if listening.ip().is_unspecified() {
        // A listener on `::` takes IPv4 too, and some containers have no `::1`.
        listening.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    listening
}

#[cfg(test)]
mod tests {
    use store_core::StoreUrl;

    use super::*;

    /// What a machine whose addresses are `own` would bind.
    fn bound(host: &str, own: &[&str]) -> String {
        let url: StoreUrl = format!("tcp://{host}:1").parse().unwrap();
        let listen = |address: SocketAddr| match own.contains(&&*address.ip().to_string()) {
            true => Ok(address.to_string()),
            false => Err(io::ErrorKind::AddrNotAvailable.into()),
        };
        listen_by_host(&url.endpoints(None).unwrap()[0], listen).unwrap()
    }

    #[test]
    fn own_addresses_are_bound_exactly_and_others_on_all_interfaces() {
        let own = ["127.0.0.1", "::1", "10.0.0.5", "::", "0.0.0.0"];
        assert_eq!(bound("LocalHost", &own), "127.0.0.1:1");
        assert_eq!(bound("[::1]", &own), "[::1]:1");
        assert_eq!(bound("10.0.0.5", &own), "10.0.0.5:1");
        assert_eq!(bound("10.0.0.6", &own), "[::]:1");
        assert_eq!(bound("node-0", &own), "[::]:1");
        assert_eq!(bound("node-0", &["0.0.0.0"]), "0.0.0.0:1");
    }
}
