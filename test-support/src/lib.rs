//! Processes, proxies and peers for this workspace's own tests. Everything here panics on failure.

mod certificates;
mod daemon;
mod etcd;
mod harness;
mod history;
mod leases;
mod load;
mod peers;
mod process;
mod proxy;
mod redis;
mod served;
mod torch;
pub mod world;

pub use certificates::Certificates;
pub use daemon::Daemon;
pub use etcd::EtcdCluster;
pub use harness::{Tests, assert_fails, eventually, patiently, registry};
pub use history::{Call, History, perform};
pub use leases::{
    hold, is_lost_before_it_is_free, keeps_lease, renew_past_reconnect,
    resent_acquisitions_have_one_holder,
};
pub use load::{Loss, lose_an_answer, under_load};
pub use peers::Peer;
pub use process::{Process, Signal};
pub use proxy::{Proxy, reserve_port};
pub use redis::{RedisNode, RedisService};
pub use served::Served;
pub use torch::{Torch, TorchServer, TorchServers};

/// How long a test waits for an event that must come.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);

/// The trait names of all capabilities.
pub const ALL_CAPABILITIES: [&str; 7] = [
    "KeyCounting",
    "KeyDeletion",
    "KeyListing",
    "Appending",
    "Queues",
    "PrefixDeletion",
    "Leasing",
];
