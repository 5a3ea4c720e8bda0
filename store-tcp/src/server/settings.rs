use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use crate::keepalive;
use store_proto::WireLimits;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(super) limits: WireLimits,
    pub(super) max_connections: usize,
    pub(super) max_memory: usize,
    pub(super) handshake_timeout: Duration,
    pub(super) keepalive: Duration,
    /// If it is empty, all are admitted.
    pub(super) allowed: Vec<IpNet>,
    /// A key that even the first client finds.
    pub(super) mark: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limits: WireLimits {
                value_len: 64 << 20,
                request_len: 256 << 20,
                ..WireLimits::PYTORCH
            },
            max_connections: 250_000,
            max_memory: usize::try_from(4_u64 << 30).unwrap_or(usize::MAX),
            handshake_timeout: Duration::from_secs(10),
            keepalive: keepalive::DEFAULT_IDLE,
            allowed: Vec::new(),
            mark: None,
        }
    }
}

impl Settings {
    pub(super) fn admits(&self, peer: IpAddr) -> bool {
        // A listener on `::` sees IPv4 peers as IPv6 ones.
        let is_in =
            |network: &IpNet| network.contains(&peer.to_canonical()) || network.contains(&peer);
        self.allowed.is_empty() || self.allowed.iter().any(is_in)
    }
}
