//! The `rankstore` command, which the Python package carries too.

mod args;
mod conform;
mod dashboard;
mod data;
mod existing;
mod exit;
mod group;
mod jobs;
mod output;
mod serve;
mod status;
mod tls;
mod tokens;
mod variables;

use std::ffi::OsString;

use tracing_subscriber::EnvFilter;

use crate::{Error, ErrorKind, Registry};
use args::{Args, Command};
use exit::{Answer, Failure};

/// Runs the command, whose first argument is its own name, and gives the exit status.
pub(crate) fn main(registry: &Registry, mut arguments: Vec<OsString>) -> u8 {
    log_to_stderr("info");
    variables::add_flags(&mut arguments);
    let args = match args::parse(&arguments) {
        Ok(args) => args,
        Err(status) => return status,
    };
    exit::status(run(registry, args))
}

/// Sends this process's `tracing` events to standard error, as the command does. It logs from `level`
/// up, such as `"warn"`, unless `RANKSTORE_LOG` names another. It does nothing if the process already
/// has a subscriber.
pub fn log_to_stderr(level: &str) {
    let filter = EnvFilter::try_from_env("RANKSTORE_LOG").unwrap_or_else(|_| EnvFilter::new(level));
    let _ = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false)
        .try_init();
}

fn run(registry: &Registry, args: Args) -> Result<Answer, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|cause| Failure::io("cannot start", cause))?;
    let outcome = runtime.block_on(async {
        match args.command {
            Command::Serve(serve) => serve::run(registry, *serve, args.timeout).await,
            Command::Run { .. } => {
                let message = "`run` needs Python: use the command that `pip install` of the rankstore package \
                               gives, in the environment that has PyTorch, with `run` as its first word";
                Err(Error::new(ErrorKind::InvalidArgument, message).into())
            }
            Command::Status { server, job, json, watch } => {
                let look = || status::look(registry, &server, job.as_deref(), json, args.timeout);
                match watch {
                    true => status::watch(look, json).await,
                    false => output::line(look().await?).map(|()| Answer::Yes),
                }
            }
            Command::History(job) => jobs::history(registry, job, args.timeout).await,
            Command::Stacks { job, rank } => jobs::stacks(registry, job, rank, args.timeout).await,
            Command::Drain(host) => jobs::drain(registry, host, args.timeout).await,
            Command::Undrain(host) => jobs::undrain(registry, host, args.timeout).await,
            Command::Dashboard { store, listen, job } => {
                let url = store.url_for_a_look(args.timeout)?;
                dashboard::run(registry, url, listen.as_deref(), job.as_deref()).await
            }
            Command::Jobs {
                store,
                remove,
                json,
            } => jobs::list(registry, store.url(args.timeout)?, remove.as_deref(), json).await,
            Command::Conform { store, json } => {
                conform::run(registry, store.url(args.timeout)?, json).await
            }
            Command::Collective(command) => group::run(registry, command, args.timeout).await,
            Command::Data(command) => data::run(registry, command, args.timeout).await,
        }
    });
    // A name lookup that hangs must not keep the command past its deadline.
    runtime.shutdown_background();
    outcome
}
