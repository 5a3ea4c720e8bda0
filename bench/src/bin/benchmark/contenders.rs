//! Starts a fresh server for each run.

use std::cell::RefCell;
use std::net::SocketAddr;

use bench::Watched;
use test_support::{Peer, Process, RedisService, Served, Torch};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Ours,
    PyTorch,
    Redis,
}

pub struct Contenders {
    python: RefCell<Process>,
}

impl Contenders {
    pub fn new() -> Self {
        let mut python = Torch(Peer::TlsTorch.locate().unwrap()).python();
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/peer.py"));
        Self {
            python: RefCell::new(Process::spawn(&mut python)),
        }
    }

    pub fn ask(&self, request: &str) -> String {
        let mut python = self.python.borrow_mut();
        python.say(request);
        python.next_line()
    }

    /// Runs a function of `peer.py`, whose first argument is the side.
    pub fn in_python(&self, function: &str, side: Side, arguments: &str) -> f64 {
        let side = if side == Side::Ours { "ours" } else { "peer" };
        self.ask(&format!("{function} {side} {arguments}"))
            .parse()
            .unwrap()
    }

    pub fn with_server<T>(&self, side: Side, run: impl FnOnce(SocketAddr, Watched) -> T) -> T {
        let on_loopback = |port| SocketAddr::from(([127, 0, 0, 1], port));
        match side {
            Side::Ours => {
                let served = Served::by(bench::rankstore());
                run(on_loopback(served.port), Watched(served.process.id()))
            }
            Side::PyTorch => {
                let started = self.ask("serve");
                let (id, port) = started.split_once(' ').unwrap();
                let outcome = run(
                    on_loopback(port.parse().unwrap()),
                    Watched(id.parse().unwrap()),
                );
                self.ask("stop");
                outcome
            }
            Side::Redis => {
                let redis = RedisService::single(&Peer::Redis.locate().unwrap());
                let info: String = redis.masters[0].run("INFO server");
                let id = info
                    .lines()
                    .find_map(|line| line.strip_prefix("process_id:"))
                    .unwrap();
                run(
                    redis.masters[0].daemon.address(),
                    Watched(id.parse().unwrap()),
                )
            }
        }
    }
}
