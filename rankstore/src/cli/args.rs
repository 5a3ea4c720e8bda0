use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use crate::{Result, StoreUrl};
use clap::{Parser, Subcommand};

/// The key-value store through which the processes of a distributed job find each other.
#[derive(Parser)]
#[command(name = "rankstore", bin_name = "rankstore", version, after_help = AFTER_HELP)]
pub struct Args {
    /// The deadline: 30s, 500ms, 5m, plain seconds or none [default: the URL's, or 300s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = crate::parse_duration)]
    pub timeout: Option<Duration>,

    #[command(subcommand)]
    pub command: Command,
}

const AFTER_HELP: &str = "\
Exit status: 0 done, 1 no, 2 bad usage or URL, 3 timeout, 4 any other failure.
Put -- before a key or value that starts with a hyphen.";

#[derive(Subcommand)]
pub enum Command {
    /// Run a server for PyTorch and rankstore clients, until SIGINT or SIGTERM
    Serve(Serve),
    #[command(flatten)]
    Data(Data),
    #[command(flatten)]
    Collective(Collective),
    /// Run the conformance suite on a live store, in a scratch prefix
    Conform {
        #[command(flatten)]
        store: Target,
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct Serve {
    /// The address to bind. Port 0 picks a free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:29500")]
    pub listen: String,

    /// The largest value that a request may carry, such as 8MiB [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_value_size: Option<usize>,
}

#[derive(Subcommand)]
pub enum Data {
    /// Store a value
    Set {
        #[command(flatten)]
        store: Target,
        key: String,
        /// The value, or - to read it from standard input
        #[arg(allow_negative_numbers = true)]
        value: OsString,
    },
    /// Wait for a key and print its value
    Get {
        #[command(flatten)]
        store: Target,
        key: String,
    },
    /// Add to a counter and print the sum
    Add {
        #[command(flatten)]
        store: Target,
        key: String,
        #[arg(value_name = "N", allow_negative_numbers = true)]
        delta: i64,
    },
    /// Store DESIRED if the value is EXPECTED, and print the value afterwards
    Cas {
        #[command(flatten)]
        store: Target,
        key: String,
        /// If empty, it also matches a missing key
        #[arg(allow_negative_numbers = true)]
        expected: OsString,
        #[arg(allow_negative_numbers = true)]
        desired: OsString,
    },
    /// Wait until all the keys exist
    Wait {
        #[command(flatten)]
        store: Target,
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
    },
    /// Exit with 0 if all the keys exist, and with 1 if not
    Check {
        #[command(flatten)]
        store: Target,
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
    },
    /// Delete a key, and exit with 1 if it did not exist
    Delete {
        #[command(flatten)]
        store: Target,
        key: String,
    },
    /// Print the number of keys
    Count {
        #[command(flatten)]
        store: Target,
    },
    /// Print the keys, sorted
    Keys {
        #[command(flatten)]
        store: Target,
        /// Only the keys that start with this
        prefix: Option<String>,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print the capabilities that the store has
    Capabilities {
        #[command(flatten)]
        store: Target,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
}

#[derive(Subcommand)]
pub enum Collective {
    /// Wait for all ranks
    Barrier {
        #[command(flatten)]
        place: Place,
    },
    /// Print every rank's value, in rank order
    Gather {
        #[command(flatten)]
        place: Place,
        /// The value, or - to read it from standard input
        #[arg(allow_negative_numbers = true)]
        value: OsString,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print rank 0's value
    Broadcast {
        #[command(flatten)]
        place: Place,
        /// The value, or - to read it from standard input. Only rank 0 needs one
        #[arg(allow_negative_numbers = true)]
        value: Option<OsString>,
    },
}

#[derive(clap::Args)]
pub struct Place {
    #[command(flatten)]
    pub store: Target,
    /// The group's name, which can be used again
    pub name: String,
    /// This process's number, from 0 [default: the URL's, $RANK or $SLURM_PROCID]
    #[arg(long)]
    pub rank: Option<u32>,
    /// The number of ranks [default: the URL's, $WORLD_SIZE or $SLURM_NTASKS]
    #[arg(long)]
    pub world_size: Option<u32>,
}

#[derive(clap::Args)]
pub struct Target {
    /// The store, such as tcp://127.0.0.1:29500 or env://
    url: String,
}

impl Target {
    /// The URL for a command that is no rank of the job.
    pub fn url(&self, timeout: Option<Duration>) -> Result<StoreUrl> {
        Ok(self.member_url(timeout)?.into_visitor())
    }

    pub fn member_url(&self, timeout: Option<Duration>) -> Result<StoreUrl> {
        let url = self.url.parse::<StoreUrl>()?;
        Ok(match timeout {
            Some(Duration::MAX) => url.with_option("timeout", "none"),
            Some(timeout) => url.with_option("timeout", timeout.as_secs_f64()),
            None => url,
        })
    }
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let unit = match unit.trim() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size = number.parse::<usize>().ok().zip(unit);
    let size = size.and_then(|(number, unit)| number.checked_mul(unit));
    (size.filter(|size| *size >= 64))
        .ok_or("write a size from 64 bytes up, in bytes, KiB, MiB or GiB, such as 8MiB")
}

/// On a mistake, or after `--help`, this prints what there is to say and gives the exit status.
pub fn parse(arguments: &[OsString]) -> Result<Args, u8> {
    Args::try_parse_from(arguments).map_err(|error| {
        if !error.use_stderr() {
            let _ = error.print();
            return 0;
        }
        // A URL in the wrong place is quoted, password and all.
        let mut text = error.to_string();
        for argument in arguments.iter().filter_map(|argument| argument.to_str()) {
            if argument.contains("://") {
                let url = argument.parse::<StoreUrl>().map(|url| url.to_string());
                let quoted = argument
                    .strip_prefix("--")
                    .and_then(|flag| flag.split_once('='));
                let quoted = quoted.map_or(argument, |(_, value)| value);
                text = text.replace(quoted, url.as_deref().unwrap_or("URL"));
            }
        }
        let _ = write!(std::io::stderr(), "{text}");
        super::exit::BAD_USAGE
    })
}
