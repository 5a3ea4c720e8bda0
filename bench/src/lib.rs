//! A stock client's bytes, and readings of a server's process. Everything here panics on failure, and
//! needs Linux.

use std::net::SocketAddr;
use std::process::Command;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// The opcodes in use here.
#[allow(missing_docs)]
pub mod opcode {
    pub const SET: u8 = 0x01;
    pub const GET: u8 = 0x03;
    pub const ADD: u8 = 0x04;
    pub const CHECK: u8 = 0x05;
    pub const WAIT: u8 = 0x06;
    pub const MULTI_GET: u8 = 0x0a;
    pub const CANCEL_WAIT: u8 = 0x0c;
    pub const BARRIER: u8 = 0x12;
}

/// Bytes behind their length.
pub fn field(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&(bytes.as_ref().len() as u64).to_le_bytes(), bytes.as_ref()].concat()
}

/// A request on one key, with whatever follows the key.
pub fn request(opcode: u8, key: &str, rest: &[u8]) -> Vec<u8> {
    [&[opcode][..], &field(format!("/{key}")), rest].concat()
}

/// A request on a list of keys.
pub fn list(opcode: u8, keys: impl ExactSizeIterator<Item = impl AsRef<str>>) -> Vec<u8> {
    let mut bytes = [&[opcode][..], &(keys.len() as u64).to_le_bytes()].concat();
    for key in keys {
        bytes.extend((key.as_ref().len() as u64 + 1).to_le_bytes());
        bytes.push(b'/');
        bytes.extend(key.as_ref().as_bytes());
    }
    bytes
}

/// A connection that checks every reply.
#[derive(Debug)]
pub struct Client(pub TcpStream);

impl Client {
    /// Connects, and says nothing.
    pub async fn bare(server: SocketAddr) -> Self {
        let stream = TcpStream::connect(server).await.unwrap();
        stream.set_nodelay(true).unwrap();
        // So that closed connections do not use up the ports.
        stream.set_zero_linger().unwrap();
        Self(stream)
    }

    /// Connects, and shakes hands as PyTorch does.
    pub async fn connect(server: SocketAddr) -> Self {
        let mut client = Self::bare(server).await;
        client
            .exchange(b"\x00\xce\xf7\x85\x3c\x0dping", b"ping")
            .await;
        client
    }

    /// Sends bytes.
    pub async fn send(&mut self, request: &[u8]) {
        self.0.write_all(request).await.unwrap();
    }

    /// Reads exactly these bytes.
    pub async fn expect(&mut self, expected: &[u8]) {
        let mut reply = vec![0; expected.len().min(64 << 10)];
        for part in expected.chunks(64 << 10) {
            self.0.read_exact(&mut reply[..part.len()]).await.unwrap();
            assert!(reply.starts_with(part), "a wrong reply");
        }
    }

    /// Both in turn.
    pub async fn exchange(&mut self, request: &[u8], expected: &[u8]) {
        self.send(request).await;
        self.expect(expected).await;
    }
}

/// A process, by its id.
#[derive(Clone, Copy, Debug)]
pub struct Watched(pub u32);

impl Watched {
    fn entries(self, folder: &str) -> impl Iterator<Item = std::fs::DirEntry> {
        std::fs::read_dir(format!("/proc/{}/{folder}", self.0))
            .unwrap()
            .flatten()
    }

    /// Of all its threads.
    pub fn cpu_seconds(self) -> f64 {
        self.cpu_seconds_of("")
    }

    /// Of the threads whose names start so.
    pub fn cpu_seconds_of(self, name: &str) -> f64 {
        let nanoseconds = self.entries("task").filter_map(|thread| {
            let read = |file| std::fs::read_to_string(thread.path().join(file)).ok();
            read("comm").filter(|own| own.starts_with(name))?;
            read("schedstat")?.split(' ').next()?.parse::<f64>().ok()
        });
        nanoseconds.sum::<f64>() / 1e9
    }

    /// A line of its status, such as `VmRSS`, or `VmHWM` for the peak.
    pub fn mib(self, label: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        let line = status.lines().find(|line| line.starts_with(label)).unwrap();
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    }

    /// What it keeps in files in memory, which its resident size leaves out.
    pub fn unmapped_mib(self) -> f64 {
        let sizes = self.entries("fd").filter_map(|descriptor| {
            let target = std::fs::read_link(descriptor.path()).ok()?;
            let is_in_memory = target.to_str()?.starts_with("/memfd:");
            Some(descriptor.path().metadata().ok()?.len()).filter(|_| is_in_memory)
        });
        sizes.sum::<u64>() as f64 / f64::from(1 << 20)
    }

    /// Makes the peak start again from here.
    pub fn reset_peak(self) {
        std::fs::write(format!("/proc/{}/clear_refs", self.0), "5").unwrap();
    }

    /// How many it has open.
    pub fn descriptors(self) -> usize {
        self.entries("fd").count()
    }
}

/// The `rankstore` command that was built beside this program.
pub fn rankstore() -> Command {
    Command::new(std::env::current_exe().unwrap().with_file_name("rankstore"))
}

/// Makes sure that this process, and those that it starts, may have so many connections.
pub fn allow_connections(count: u64) {
    let limit = rlimit::increase_nofile_limit(u64::MAX).unwrap();
    assert!(
        limit > count + 100,
        "this needs {count} descriptors, and `ulimit -Hn` is {limit}"
    );
}
