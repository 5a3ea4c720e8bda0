use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use super::serve::Serve;
use super::tls::Tls;
use crate::{Result, StoreUrl};
use clap::{Parser, Subcommand};
use store_core::text::{escaped, shown_address};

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

pub const TIME_FOR_A_LOOK: Duration = Duration::from_secs(10);

const AFTER_HELP: &str = "\
Exit status: 0 done, 1 no, 2 bad usage or URL, 3 timeout, 4 any other failure.
A server that asks for a token is given RANKSTORE_TOKEN.
Put -- before a key or value that starts with a hyphen.";

#[derive(Subcommand)]
pub enum Command {
    /// Run a server for PyTorch and rankstore clients, until SIGINT or SIGTERM
    #[command(
        after_help = "Each flag can also be a variable: RANKSTORE_MAX_MEMORY for --max-memory, and so on.\n\
                      With RANKSTORE_TOKEN set, clients need that token."
    )]
    Serve(Box<Serve>),
    /// Run torchrun on rankstore, with any of its flags; it needs the Python package
    #[command(disable_help_flag = true)]
    Run {
        /// torchrun's flags, the script and its arguments
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    #[command(flatten)]
    Data(Data),
    #[command(flatten)]
    Collective(Collective),
    /// Show a torchrun job, or who waits for what at a server; HOST:PORT means a server's --admin
    Status {
        #[command(flatten)]
        server: Target,
        /// The job's --rdzv-id [default: the only job]
        #[arg(long, value_name = "ID")]
        job: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show it again every two seconds, until interrupted
        #[arg(long)]
        watch: bool,
    },
    /// Show a torchrun job's attempts, each with its times and the cause of its end
    History(JobArgs),
    /// Show where a torchrun job's workers are now, with equal stacks grouped
    Stacks {
        #[command(flatten)]
        job: JobArgs,
        /// Show only this rank
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
    },
    /// Move a torchrun job off a host, and keep it off
    Drain(HostArgs),
    /// Let a torchrun job use a host again that was drained, or counts as bad
    Undrain(HostArgs),
    /// Serve a read-only page of a store's torchrun jobs, and their metrics at /metrics
    Dashboard {
        #[command(flatten)]
        store: Target,
        /// Where to listen; port 0 picks a free one [default: 127.0.0.1:29480, or a free port if that is taken]
        #[arg(long, value_name = "ADDR")]
        listen: Option<String>,
        /// Show only the job with this --rdzv-id
        #[arg(long, value_name = "ID")]
        job: Option<String>,
    },
    /// List a store's torchrun jobs, each with its state, attempts and times
    Jobs {
        #[command(flatten)]
        store: Target,
        /// Instead, delete what is left of this job, so that its id can be used again
        #[arg(long, value_name = "ID", conflicts_with = "json")]
        remove: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run the conformance suite on a live store, in a scratch prefix
    Conform {
        #[command(flatten)]
        store: Target,
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
    },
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
    /// Delete the keys and queues under a prefix, and print the number of keys
    Clear {
        #[command(flatten)]
        store: Target,
        /// What their names start with, taken literally
        prefix: Option<String>,
        /// Allow an empty prefix on a URL that has none, which deletes everything
        #[arg(long)]
        all: bool,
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
    /// Print the names of the leases that are held, sorted
    Leases {
        #[command(flatten)]
        store: Target,
        /// Only the names that start with this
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
        place: GroupArgs,
    },
    /// Print every rank's value, in rank order
    Gather {
        #[command(flatten)]
        place: GroupArgs,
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
        place: GroupArgs,
        /// The value, or - to read it from standard input. Only rank 0 needs one
        #[arg(allow_negative_numbers = true)]
        value: Option<OsString>,
    },
}

#[derive(clap::Args)]
pub struct JobArgs {
    #[command(flatten)]
    pub store: Target,
    /// The job's --rdzv-id [default: the only job]
    #[arg(long, value_name = "ID")]
    pub job: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct HostArgs {
    #[command(flatten)]
    pub job: JobArgs,
    /// The node's name, as `status` shows it
    pub host: String,
}

#[derive(clap::Args)]
pub struct GroupArgs {
    #[command(flatten)]
    pub store: Target,
    /// The group's name, which can be used again
    pub name: String,
    /// This process's number, from 0 [default: the URL's, or torchrun's, MPI's or Slurm's]
    #[arg(long)]
    pub rank: Option<u32>,
    /// The number of ranks [default: the URL's, or torchrun's, MPI's or Slurm's]
    #[arg(long)]
    pub world_size: Option<u32>,
}

#[derive(clap::Args)]
pub struct Target {
    /// The store, such as tcp://127.0.0.1:29500 or env://
    pub url: String,
    #[command(flatten)]
    pub tls: Tls,
}

impl Target {
    /// The URL for a command that is no rank of the job.
    pub fn url(&self, timeout: Option<Duration>) -> Result<StoreUrl> {
        Ok(self.member_url(timeout)?.into_visitor())
    }

    /// The URL for a command that only looks, and should soon say so if nothing answers.
    pub fn url_for_a_look(&self, timeout: Option<Duration>) -> Result<StoreUrl> {
        let own_timeout = self.url(None)?.duration_option("timeout")?;
        self.url(timeout.or(own_timeout).or(Some(TIME_FOR_A_LOOK)))
    }

    pub fn member_url(&self, timeout: Option<Duration>) -> Result<StoreUrl> {
        let mut url = self.url.parse::<StoreUrl>()?;
        let Tls {
            tls_ca,
            tls_cert,
            tls_key,
        } = &self.tls;
        for (option, file) in [("ca", tls_ca), ("cert", tls_cert), ("key", tls_key)] {
            if let Some(file) = file {
                url = url.with_option(option, file);
            }
        }
        Ok(match timeout {
            Some(timeout) => url.with_timeout(timeout),
            None => url,
        })
    }
}

/// On a mistake, or after `--help`, this prints what there is to say and gives the exit status.
pub fn parse(arguments: &[OsString]) -> Result<Args, u8> {
    Args::try_parse_from(arguments).map_err(|error| {
        if !error.use_stderr() {
            let _ = error.print();
            return 0;
        }
        // An argument in the wrong place is quoted, password and all.
        let mut text = error.to_string();
        for argument in arguments.iter().map(|argument| argument.to_string_lossy()) {
            let flag_and_value = argument
                .strip_prefix("--")
                .and_then(|flag| flag.split_once('='));
            let value = flag_and_value.map_or(&*argument, |(_, value)| value);
            text = text.replace(
                &format!("'{value}'"),
                &format!("'{}'", shown_argument(value)),
            );
        }
        let _ = write!(std::io::stderr(), "{text}");
        super::exit::BAD_USAGE
    })
}

fn shown_argument(argument: &str) -> String {
    // A number, however it is written, with or without a unit.
    let number = argument.trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == '%');
    if !number.is_empty()
        && number
            .chars()
            .all(|c| c.is_ascii_digit() || ",._ ".contains(c))
    {
        return argument.to_owned();
    }
    match argument.parse::<StoreUrl>() {
        Ok(url) if url.authority().contains('=') => "URL".to_owned(),
        // Without its options, which no backend has checked.
        Ok(url) => url
            .to_string()
            .split('?')
            .next()
            .unwrap_or_default()
            .to_owned(),
        Err(_) => escaped(shown_address(argument)),
    }
}
