//! The `rankstore` command.

mod args;
mod conform;
mod data;
mod exit;
mod group;
mod output;
mod serve;

use std::process::ExitCode;

use tracing_subscriber::EnvFilter;

use args::{Args, Command};
use exit::{Answer, Failure};

fn main() -> ExitCode {
    let args = match args::parse() {
        Ok(args) => args,
        Err(status) => return status,
    };
    let filter =
        EnvFilter::try_from_env("RANKSTORE_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    exit::status(run(args))
}

fn run(args: Args) -> Result<Answer, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|cause| Failure::io("cannot start", cause))?;
    let outcome = runtime.block_on(async {
        match args.command {
            Command::Serve(serve) => serve::run(serve).await,
            Command::Conform { store, json } => conform::run(store.url(args.timeout)?, json).await,
            Command::Collective(command) => group::run(command, args.timeout).await,
            Command::Data(command) => data::run(command, args.timeout).await,
        }
    });
    // A name lookup that hangs must not keep the command past its deadline.
    runtime.shutdown_background();
    outcome
}
