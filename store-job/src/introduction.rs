//! Has the workers' server admit this machine.
//!
//! The server goes by the source address of a connection that proves the attempt's secret, so address translation
//! is no obstacle. That address depends on the destination, and workers may reach node 0 by any of its names. So the
//! agent comes by each.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use store_core::backend::Deadline;
use store_core::{Error, ErrorKind, Result};
use store_tcp::admit_this_machine;
use tokio::net::lookup_host;

use crate::dial::{DIAL_TIMEOUT, Offer, Secret};

async fn knock(address: SocketAddr, secret: Secret) -> Result<()> {
    let admitted = Deadline::after(DIAL_TIMEOUT).run(admit_this_machine(address, &secret.0));
    (admitted.await).unwrap_or_else(|| Err(Error::new(ErrorKind::Timeout, "no answer")))
}

/// `reached` is where the workers' `MASTER_ADDR` has led. Only that way is awaited, since others may lead nowhere.
pub(crate) async fn introduce(offer: &Offer, mut reached: SocketAddr) -> Result<()> {
    reached.set_port(offer.port);
    let tried = Arc::new(Mutex::new(HashSet::from([reached])));
    for host in offer.hosts.iter().chain(&offer.addresses) {
        let (place, secret) = ((host.clone(), offer.port), offer.secret.clone());
        let tried = Arc::clone(&tried);
        tokio::spawn(async move {
            for address in lookup_host(place).await.into_iter().flatten() {
                if !address.ip().is_loopback() && tried.lock().insert(address) {
                    tokio::spawn(knock(address, secret.clone()));
                }
            }
        });
    }
    knock(reached, offer.secret.clone()).await.map_err(|cause| {
        Error::new(ErrorKind::Io, "node 0's server has not admitted this node").with_source(cause)
    })
}
