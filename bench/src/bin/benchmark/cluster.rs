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
    /// With the totals from before the relays have connected.
    pub async fn start(
        root: SocketAddr,
        process: Watched,
        ranks: usize,
        has_relays: bool,
    ) -> (Self, [f64; 3]) {
        let url = format!("tcp://{root}");
        let relay = || Server::builder().upstream(rankstore::registry(), url.parse().unwrap());
        let relays = 0..usize::from(has_relays) * ranks / RANKS_PER_RELAY;
        let mut cluster = Self {
            root,
            process,
            ranks,
            relays: Vec::new(),
            onlooker: rankstore::open(&url).await.unwrap(),
        };
        let before = cluster.totals().await;
        (cluster.relays).extend(relays.map(|_| relay().bind("127.0.0.1:0").unwrap()));
        (cluster, before)
    }

    /// Where each rank connects.
    pub fn servers(&self) -> impl Iterator<Item = SocketAddr> {
        let relay_of = |rank| self.relays.get(rank / RANKS_PER_RELAY);
        (0..self.ranks).map(move |rank| relay_of(rank).map_or(self.root, Server::local_addr))
    }

    pub async fn status(&self) -> Status {
        Status::of(&*self.onlooker).await.unwrap()
    }

    /// The root's requests, its seconds of CPU, and those of the relays.
    pub async fn totals(&self) -> [f64; 3] {
        let of_relays = Watched(std::process::id()).cpu_seconds_of("rankstore-serve");
        let of_root = self.process.cpu_seconds();
        [self.status().await.requests as f64, of_root, of_relays]
    }

    /// What the totals have grown by, without the request for them. Without relays, their CPU is NaN.
    pub async fn since(&self, before: [f64; 3]) -> [f64; 3] {
        let now = self.totals().await;
        [
            now[0] - before[0] - 1.0,
            now[1] - before[1],
            if self.relays.is_empty() {
                f64::NAN
            } else {
                now[2] - before[2]
            },
        ]
    }
}
