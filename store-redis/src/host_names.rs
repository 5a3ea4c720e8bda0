//! The names that a server's certificate may be for. Sentinels and clusters give out IP addresses,
//! which few certificates list.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;
use redis::RedisFuture;
use redis::io::AsyncDNSResolver;
use store_core::Endpoint;

pub(crate) struct HostNames {
    in_url: Vec<String>,
    /// For an IP address, the name that its node announces, or that its certificate last had.
    known: Mutex<HashMap<Endpoint, String>>,
}

impl HostNames {
    pub(crate) fn new(seeds: &[Endpoint]) -> Self {
        let named = seeds.iter().filter(|seed| ip(seed).is_none());
        Self {
            in_url: named.map(|seed| seed.host().to_owned()).collect(),
            known: Mutex::default(),
        }
    }

    pub(crate) fn learn(&self, address: &Endpoint, name: String) {
        self.known.lock().insert(address.clone(), name);
    }

    /// The likeliest name comes first. A server that is reached by a name must have that one.
    pub(crate) fn candidates(&self, address: &Endpoint) -> Vec<String> {
        let own = address.host().to_owned();
        if ip(address).is_none() {
            return vec![own];
        }
        let known = self.known.lock().get(address).cloned();
        let all = known.into_iter().chain([own]).chain(self.in_url.clone());
        let mut seen = HashSet::new();
        all.filter(|name| seen.insert(name.clone())).collect()
    }
}

/// Leads to one address, whichever name the certificate is checked for.
pub(crate) struct FixedAddress(pub(crate) IpAddr);

impl AsyncDNSResolver for FixedAddress {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}

pub(crate) fn ip(address: &Endpoint) -> Option<IpAddr> {
    address.host().parse().ok()
}
