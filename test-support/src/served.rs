use std::process::Command;

use crate::Process;

/// A running `rankstore serve`, on a free loopback port.
#[derive(Debug)]
pub struct Served {
    /// The server.
    pub process: Process,
    /// Its `tcp://` URL.
    pub url: String,
    /// Its port.
    pub port: u16,
}

impl Served {
    /// `rankstore` is the program, perhaps behind a wrapper.
    pub fn by(rankstore: Command) -> Self {
        Self::with(rankstore, "")
    }

    /// With further flags, which are split at their spaces.
    pub fn with(mut rankstore: Command, flags: &str) -> Self {
        rankstore.args(["serve", "--listen", "127.0.0.1:0"]);
        let process = Process::spawn(rankstore.args(flags.split_whitespace()));
        let line = process.next_line();
        let port = line.strip_prefix("listening on tcp://127.0.0.1:").unwrap();
        Self {
            url: format!("tcp://127.0.0.1:{port}"),
            port: port.parse().unwrap(),
            process,
        }
    }
}

/// The `rankstore` command, for the tests of the crate that builds it.
#[macro_export]
macro_rules! rankstore {
    () => {
        std::process::Command::new(env!("CARGO_BIN_EXE_rankstore"))
    };
}
