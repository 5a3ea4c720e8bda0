use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::Process;

/// A Python that has PyTorch.
#[derive(Clone, Debug)]
pub struct Torch(pub PathBuf);

impl Torch {
    /// The interpreter, set up to keep all traffic on loopback.
    pub fn python(&self) -> Command {
        let mut command = Command::new(&self.0);
        command
            .arg("-u")
            // PyTorch's client makes a reverse DNS query for each connection.
            .env("RES_OPTIONS", "attempts:0")
            .env(
                "GLOO_SOCKET_IFNAME",
                if cfg!(target_os = "macos") {
                    "lo0"
                } else {
                    "lo"
                },
            )
            .env("OMP_NUM_THREADS", "1");
        command
    }

    /// The interpreter, about to run `script` from `test-support/python`.
    pub fn script(&self, script: &str) -> Command {
        let mut command = self.python();
        command.arg(Self::script_path(script));
        command
    }

    /// Where `script` is.
    pub fn script_path(script: &str) -> String {
        format!("{}/python/{script}", env!("CARGO_MANIFEST_DIR"))
    }
}

/// Starts PyTorch's own servers. They share one process, because importing PyTorch takes seconds.
#[derive(Debug)]
pub struct TorchServers {
    torch: Torch,
    uses_libuv: bool,
    process: OnceLock<Mutex<Process>>,
}

impl TorchServers {
    /// Nothing runs until the first server is asked for.
    pub fn new(torch: Torch, uses_libuv: bool) -> Arc<Self> {
        Arc::new(Self {
            torch,
            uses_libuv,
            process: OnceLock::new(),
        })
    }

    /// A new, empty server on loopback.
    pub fn start(self: &Arc<Self>) -> (TorchServer, SocketAddr) {
        let port = self.ask("start").parse().unwrap();
        let servers = Arc::clone(self);
        (TorchServer { servers, port }, ([127, 0, 0, 1], port).into())
    }

    fn ask(&self, request: &str) -> String {
        let kind = if self.uses_libuv { "libuv" } else { "legacy" };
        let spawn = || Mutex::new(Process::spawn(self.torch.script("servers.py").arg(kind)));
        let mut process = self.process.get_or_init(spawn).lock();
        process.say(request);
        process.next_line()
    }
}

/// Stops its server when dropped. PyTorch 2.3's libuv servers stop only with their [`TorchServers`].
#[derive(Debug)]
pub struct TorchServer {
    servers: Arc<TorchServers>,
    port: u16,
}

impl Drop for TorchServer {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.servers.ask(&format!("drop {}", self.port));
        }
    }
}
