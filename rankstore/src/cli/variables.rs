//! The flags of `serve` that variables give, such as `RANKSTORE_MAX_MEMORY` for `--max-memory`.

use std::ffi::OsString;

use clap::CommandFactory;
use clap::parser::ValueSource;

use super::args::Args;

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
