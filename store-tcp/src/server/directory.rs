//! The stores of a running server, and which token or address opens each.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::HashSet;
use store_proto::handshake::{Keyring, Nonce, Token};

use super::tenant::Tenant;
use super::tenants::{Allotment, DEFAULT};

pub(super) struct Directory {
    by_name: BTreeMap<Option<String>, (Arc<Tenant>, Vec<Token>)>,
    pub(super) keyring: Keyring<Arc<Tenant>>,
    /// For the clients that need no token.
    pub(super) default: Option<Arc<Tenant>>,
    /// The addresses that holders of the token have had admitted.
    pub(super) machines: HashSet<IpAddr>,
}

impl Directory {
    pub(super) fn new(salt: Nonce) -> Self {
        Self {
            by_name: BTreeMap::new(),
            keyring: Keyring::new(salt),
            default: None,
            machines: HashSet::new(),
        }
    }

    pub(super) fn find(&self, name: &Option<String>) -> Option<Arc<Tenant>> {
        Some(Arc::clone(&self.by_name.get(name)?.0))
    }

    pub(super) fn tenants(&self) -> impl ExactSizeIterator<Item = &Arc<Tenant>> {
        self.by_name.values().map(|(tenant, _)| tenant)
    }

    /// Takes these in place of all that it had, and gives those that are gone. Whoever came in by a token that no
    /// longer holds is dropped.
    pub(super) fn replace(&mut self, all: Vec<(Arc<Tenant>, Allotment)>) -> Vec<Arc<Tenant>> {
        let mut old = std::mem::take(&mut self.by_name);
        for (tenant, allotment) in all {
            let (_, before) = old.remove(&allotment.name).unzip();
            if (before.iter().flatten()).any(|token| !allotment.tokens.contains(token)) {
                tenant.revoke();
            }
            tenant.allot(&allotment);
            (self.by_name).insert(allotment.name, (tenant, allotment.tokens));
        }
        let tokens = self.by_name.values().flat_map(|(tenant, tokens)| {
            (tokens.iter()).map(|token| (token.clone(), Arc::clone(tenant)))
        });
        self.keyring.replace(tokens);
        self.default = self
            .find(&None)
            .or_else(|| self.find(&Some(DEFAULT.into())));
        let gone = old.into_values().map(|(tenant, _)| tenant);
        gone.inspect(|tenant| tenant.revoke()).collect()
    }
}
