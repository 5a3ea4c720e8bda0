//! The flags of `serve` that variables give, such as `RANKSTORE_MAX_MEMORY` for `--max-memory`.

use std::ffi::OsString;
use std::net::SocketAddr;

use clap::CommandFactory;
use clap::parser::ValueSource;

use super::args::Args;
use crate::{Error, ErrorKind, Result};

/// Adds the flags that `arguments` lack. Clap's `env` would take a blank variable for a value, and
/// would not say where a bad one came from.
pub fn add_flags(arguments: &mut Vec<OsString>) {
    let command = Args::command();
    let matches = command.clone().try_get_matches_from(&*arguments);
    let (Some(("serve", given)), Some(serve), Some(position)) = (
        matches.as_ref().ok().and_then(|all| all.subcommand()),
        command.find_subcommand("serve"),
        arguments.iter().position(|word| word == "serve"),
    ) else {
        return;
    };
    for flag in serve.get_arguments().chain(command.get_arguments()) {
        let source = given.value_source(flag.get_id().as_str());
        let (Some(name), false) = (flag.get_long(), source == Some(ValueSource::CommandLine))
        else {
            continue;
        };
        let variable = format!("RANKSTORE_{}", name.to_uppercase().replace('-', "_"));
        let value = std::env::var_os(&variable).unwrap_or_default();
        let value = value.to_string_lossy();
        if !value.trim().is_empty() {
            tracing::info!("taking --{name} from {variable}");
            arguments.insert(position + 1, format!("--{name}={}", value.trim()).into());
        }
    }
}

/// For a server that no flag closes. Fails if a variable was meant to, but is blank or misspelt.
pub fn check_meant_open(addresses: &[SocketAddr]) -> Result<()> {
    // The server itself reads this one, and refuses it if it is blank.
    if std::env::var_os("RANKSTORE_TOKEN").is_some() {
        return Ok(());
    }
    let stems: &[&str] = match addresses.iter().all(|it| it.ip().is_loopback()) {
        true => &["RANKSTORE_TOKEN"],
        false => &["RANKSTORE_TOKEN", "RANKSTORE_ALLOW", "RANKSTORE_TLS_CA"],
    };
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if stems.iter().any(|stem| name.starts_with(stem)) {
            let (fault, remedy) = match value.to_string_lossy().trim() {
                "" => ("is set but blank", "give it a value"),
                _ => ("is unknown", "use a name that `serve --help` gives"),
            };
            let message =
                format!("{name} {fault}, so the server would admit all; {remedy}, or unset it");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
    }
    Ok(())
}
