use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::tenants::Tenants;
use crate::keepalive;
use store_proto::WireLimits;
use store_proto::handshake::Token;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) limits: WireLimits,
    pub(super) max_connections: usize,
    pub(super) max_memory: usize,
    pub(super) handshake_timeout: Duration,
    pub(super) keepalive: Duration,
    /// The networks that need no token. If there are none, and no tokens either, all are admitted.
    pub(super) allowed: Vec<IpNet>,
    pub(super) token: Option<Token>,
    /// As they are at the start.
    pub(super) tenants: Option<Tenants>,
    /// Whether a client with the token may have its address admitted.
    pub(super) admits_machines: bool,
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
            token: None,
            tenants: None,
            admits_machines: false,
            mark: None,
        }
    }
}

impl Settings {
    pub(super) fn has_tokens(&self) -> bool {
        self.token.is_some() || self.tenants.is_some()
    }

    pub(super) fn is_open_to_all(&self) -> bool {
        self.allowed.is_empty() && !self.has_tokens()
    }

    /// Whether a client at this address needs no token.
    pub(super) fn admits(&self, peer: IpAddr) -> bool {
        // An IPv4 address can also be written, or seen, as an IPv6 one.
        let mapped = match peer {
            IpAddr::V4(peer) => peer.to_ipv6_mapped().into(),
            peer => peer,
        };
        let is_in = |network: &IpNet| match network {
            IpNet::V6(network) if network.addr().to_ipv4_mapped().is_some() => {
                IpNet::V6(*network).contains(&mapped)
            }
            network => network.contains(&peer.to_canonical()),
        };
        self.is_open_to_all() || self.allowed.iter().any(is_in)
    }
}
