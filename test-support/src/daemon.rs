use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::{Process, Signal, eventually, reserve_port};

/// Kills the server when standard input closes, so it never outlives the test. The server takes the shell's
/// place, since only a child can be waited for.
const TETHER: &str =
    r#"exec 3<&0; { read -r _ <&3; kill -9 0; } & exec "$@" </dev/null >log 2>&1 3<&-"#;

/// A third party's server, with a folder and two loopback ports that it keeps across restarts.
#[derive(Debug)]
pub struct Daemon {
    /// For clients.
    pub port: u16,
    /// For its peers, or for TLS.
    pub second_port: u16,
    program: PathBuf,
    arguments: Mutex<Vec<String>>,
    process: Mutex<Option<Process>>,
    folder: TempDir,
    _reserved: [TcpSocket; 2],
}

impl Daemon {
    /// It is not running yet.
    pub(crate) fn new(program: &Path) -> Self {
        let ((first, port), (second, second_port)) = (reserve_port(), reserve_port());
        Self {
            port,
            second_port,
            program: program.to_owned(),
            arguments: Mutex::default(),
            process: Mutex::default(),
            folder: tempfile::tempdir().unwrap(),
            _reserved: [first, second],
        }
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port).into()
    }

    /// Its working directory.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Starts it, and waits until it listens.
    pub(crate) fn start(&self, arguments: &[String]) {
        *self.arguments.lock() = arguments.to_vec();
        let mut command = Command::new("sh");
        command
            .args(["-c", TETHER, "sh"])
            .arg(&self.program)
            .args(arguments);
        *self.process.lock() = Some(Process::spawn(command.current_dir(self.folder())));
        eventually("the server listens", || self.is_listening());
    }

    /// Kills it, and starts it with further `flags`.
    pub fn restart_with(&self, flags: &[&str]) {
        self.kill();
        let mut arguments = self.arguments.lock().clone();
        arguments.extend(flags.iter().map(|flag| flag.to_string()));
        self.start(&arguments);
    }

    fn is_listening(&self) -> bool {
        TcpStream::connect(self.address()).is_ok()
    }

    /// As `kill -9` does.
    pub fn kill(&self) {
        self.process.lock().take();
        eventually("the server is gone", || !self.is_listening());
    }

    /// For stopping it and letting it go on.
    pub fn signal(&self, signal: Signal) {
        self.process.lock().as_ref().unwrap().signal_all(signal);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.folder().join("log")).unwrap_or_default();
            let last_lines = Vec::from_iter(log.lines().rev().take(5));
            eprintln!(
                "the log of port {}, last line first: {last_lines:#?}",
                self.port
            );
        }
    }
}
