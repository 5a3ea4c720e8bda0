//! A root, and real relays in this process.

use std::net::SocketAddr;
use std::sync::Arc;

use bench::Watched;
use rankstore::{Server, Store};
use store_tcp::status::Status;

pub const RANKS_PER_RELAY: usize = 8;

pub struct Cluster {
    root: SocketAddr,
    process: Watched,
    ranks: usize,
    relays: Vec<Server>,
    onlooker: Arc<dyn Store>,
}

impl Cluster {
    pub async fn start(root: SocketAddr, process: Watched, ranks: usize, has_relays: bool) -> Self {
        let url = format!("tcp://{root}");
        let relay = || Server::builder().upstream(rankstore::registry(), url.parse().unwrap());
        let relays = 0..usize::from(has_relays) * ranks / RANKS_PER_RELAY;
        Self {
            root,
            process,
            ranks,
            relays: Vec::from_iter(relays.map(|_| relay().bind("127.0.0.1:0").unwrap())),
            onlooker: rankstore::open(&url).await.unwrap(),
        }
    }

    /// Where each rank connects.
    pub fn servers(&self) -> impl Iterator<Item = SocketAddr> {
        let relay_of = |rank| self.relays.get(rank / RANKS_PER_RELAY);
        (0..self.ranks).map(move |rank| relay_of(rank).map_or(self.root, Server::local_addr))
    }

    pub async fn status(&self) -> Status {
        Status::of(&*self.onlooker).await.unwrap()
    }

    /// The root's requests, its seconds of CPU, and those of the relays, which are NaN if there are none.
    pub async fn totals(&self) -> [f64; 3] {
        let of_relays = match self.relays.is_empty() {
            true => f64::NAN,
            false => Watched(std::process::id()).cpu_seconds_of("rankstore-serve"),
        };
        let of_root = self.process.cpu_seconds();
        [self.status().await.requests as f64, of_root, of_relays]
    }

    /// What the totals have grown by, without the request for them.
    pub async fn since(&self, before: [f64; 3]) -> [f64; 3] {
        let now = self.totals().await;
        [
            now[0] - before[0] - 1.0,
            now[1] - before[1],
            now[2] - before[2],
        ]
    }
}
