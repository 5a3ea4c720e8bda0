//! Starts a fresh server for each run.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::process::Command;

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

    /// The peers' versions, and the machine.
    pub fn setting(&self) -> String {
        let version = |peer: Peer, word| {
            let mut command = Command::new(peer.locate().unwrap());
            let lines = Process::spawn(command.arg("--version")).succeed();
            let version = lines[0].split(' ').nth(word).unwrap();
            version.trim_start_matches("v=").to_owned()
        };
        let read = |path| std::fs::read_to_string(path).unwrap();
        let processors = read("/proc/cpuinfo");
        let model =
            (processors.lines()).find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        format!(
            "PyTorch {}, Redis {}, etcd {}; {} cores of {}; Linux {}.",
            self.ask("version"),
            version(Peer::Redis, 2),
            version(Peer::Etcd, 2),
            std::thread::available_parallelism().unwrap(),
            model.map_or(std::env::consts::ARCH, |(_, model)| model),
            read("/proc/sys/kernel/osrelease").trim(),
        )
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
