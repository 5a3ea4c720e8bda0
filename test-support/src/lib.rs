//! Processes, proxies and peers for this workspace's own tests. Everything here panics on failure.

mod harness;
mod peers;
mod process;
mod proxy;
mod served;
mod torch;

pub use harness::{Tests, patiently};
pub use peers::Peer;
pub use process::{Process, Signal};
pub use proxy::{ProxiedServer, Proxy, reserve_port};
pub use served::Served;
pub use torch::{Torch, TorchServer, TorchServers};

/// How long a test waits for an event that must come.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);

/// The trait names of all capabilities.
pub const ALL_CAPABILITIES: [&str; 5] = [
    "KeyCounting",
    "KeyDeletion",
    "KeyListing",
    "Appending",
    "Queues",
];
