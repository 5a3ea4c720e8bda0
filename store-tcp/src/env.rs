//! Turns `env://` into the URL that the environment describes.

use std::sync::OnceLock;

use store_core::backend::bad_url;
use store_core::text::shown_address;
use store_core::{Error, ErrorKind, Result, StoreUrl};

pub(crate) fn resolve(url: &StoreUrl, read: impl Fn(&str) -> Option<String>) -> Result<StoreUrl> {
    if !url.authority().is_empty() {
        return Err(bad_url(
            "env:// takes no host; write env:// or tcp://HOST:PORT",
        ));
    }
    url.reject_credentials()?;
    url.reject_path()?;
    let variable = |name: &str| Some(read(name)?.trim().to_owned()).filter(|v| !v.is_empty());
    if let Some(text) = variable("RANKSTORE_URL") {
        return text
            .parse()
            .map_err(|cause| bad_variable("RANKSTORE_URL", cause));
    }

    let required = |name| {
        variable(name).ok_or_else(|| {
            bad_url(format!(
                "env:// needs RANKSTORE_URL, or MASTER_ADDR and MASTER_PORT, and {name} is not set"
            ))
        })
    };
    let (host, port) = (required("MASTER_ADDR")?, required("MASTER_PORT")?);
    let Ok(port) = port.parse::<u16>() else {
        let cause = match port.contains("://") {
            true => {
                "; Kubernetes sets it so for a service named master, so rename the service, or set \
                 MASTER_PORT yourself"
            }
            false => "",
        };
        return Err(bad_url(format!(
            "MASTER_PORT is {:?}, not a port number{cause}",
            shown_address(&port)
        )));
    };
    let authority = match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    };
    let mut resolved = "tcp://".parse::<StoreUrl>()?.with_authority(authority);
    (resolved.endpoints(None)).map_err(|cause| bad_variable("MASTER_ADDR", cause))?;
    for (name, option) in [("RANK", "rank"), ("WORLD_SIZE", "world_size")] {
        if let Some(value) = variable(name) {
            if value.parse::<u32>().is_err() && !url.is_visitor() {
                return Err(bad_url(format!("{name} is {value:?}, not a whole number")));
            }
            resolved = resolved.with_option(option, value);
        }
    }
    // torchrun's agent hosts the store, so rank 0 must not.
    if read("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True") {
        resolved = resolved.with_option("serve", false);
    }
    Ok(resolved)
}

/// Whether this is a worker of torchrun, whose agent hosts a server on that port.
pub(crate) fn is_agents_port(port: u16) -> bool {
    let variable = |name| std::env::var(name).unwrap_or_default();
    variable("TORCHELASTIC_USE_AGENT_STORE") == "True"
        && variable("MASTER_PORT").trim().parse() == Ok(port)
}

static OWN_RANK: OnceLock<u32> = OnceLock::new();

/// Tells servers, for their status, that this process has a rank that neither `RANK` nor its URLs show.
pub fn label_as_rank(rank: u32) {
    let _ = OWN_RANK.set(rank);
}

pub(crate) fn own_rank() -> Option<u32> {
    OWN_RANK
        .get()
        .copied()
        .or_else(|| std::env::var("RANK").ok()?.trim().parse().ok())
}

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| !value.trim().is_empty())
}

/// Opens `url` as this rank, wherever its number came from, so that rank 0 hosts.
///
/// `RANKSTORE_URL` is taken as it is written: it names a store that is there already.
pub fn with_rank(url: StoreUrl, rank: u32, world_size: Option<u32>) -> StoreUrl {
    if url.scheme() == "env" && is_set("RANKSTORE_URL") {
        return url;
    }
    let url = url.with_option("rank", rank);
    match world_size {
        Some(world_size) => url.with_option("world_size", world_size),
        None => url,
    }
}

/// Whether `url` is an `env://` that no process would host, because none has a rank.
pub fn lacks_rank(url: &StoreUrl) -> bool {
    url.scheme() == "env"
        && !is_set("RANKSTORE_URL")
        && !is_set("RANK")
        && url.option("rank").is_none()
        && url.option("serve").is_none()
}

/// Adds the likely cause to a failure to reach `url`, if that is what `env://` stands for.
pub(crate) fn explain_absent_host(url: &StoreUrl, error: Error) -> Error {
    let is_from_env = |env: StoreUrl| {
        let resolved = resolve(&env, |name| std::env::var(name).ok());
        lacks_rank(&env) && resolved.is_ok_and(|resolved| resolved.authority() == url.authority())
    };
    let is_plain = !url.is_visitor() && url.option("rank").or(url.option("serve")).is_none();
    if error.kind() != ErrorKind::Unreachable
        || !is_plain
        || !"env://".parse().is_ok_and(is_from_env)
    {
        return error;
    }
    let message = "nobody hosts the store: env:// hosts it in the process whose RANK is 0, and \
                   RANK is not set; set RANK and WORLD_SIZE, or start a server";
    Error::new(ErrorKind::Unreachable, message).with_source(error)
}

fn bad_variable(variable: &str, cause: Error) -> Error {
    bad_url(format!("bad {variable}")).with_source(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(environment: &str) -> String {
        let read = |name: &str| {
            let mut variables = environment.split(' ').filter_map(|v| v.split_once('='));
            variables.find_map(|(set, value)| (set == name).then(|| value.to_owned()))
        };
        match resolve(&"env://".parse().unwrap(), read) {
            Ok(url) => url.to_string(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn torchruns_variables_become_a_tcp_url() {
        let job = "MASTER_ADDR=::1 MASTER_PORT=9 RANK=0 WORLD_SIZE=2 RANKSTORE_URL=";
        let hosting = "tcp://[::1]:9?rank=0&world_size=2";
        assert_eq!(resolved(job), hosting);
        let agent = |flag| resolved(&format!("{job} TORCHELASTIC_USE_AGENT_STORE={flag}"));
        assert_eq!(agent("True"), format!("{hosting}&serve=false"));
        assert_eq!(agent("true"), hosting);
    }

    #[test]
    fn rankstore_url_wins_and_is_taken_as_it_is() {
        let environment = "RANKSTORE_URL=tcp://h:1 MASTER_ADDR=other MASTER_PORT=2 RANK=0";
        assert_eq!(resolved(environment), "tcp://h:1");
    }

    #[test]
    fn a_bad_environment_names_the_variable() {
        for (environment, expected) in [
            ("MASTER_PORT=1", "MASTER_ADDR is not set"),
            ("MASTER_ADDR=h", "MASTER_PORT is not set"),
            ("MASTER_ADDR=h MASTER_PORT=x", "MASTER_PORT is \"x\""),
            (
                "MASTER_ADDR=h MASTER_PORT=x://:hunter2@h",
                "MASTER_PORT is \"***\"",
            ),
            ("MASTER_ADDR=a:b MASTER_PORT=1", "bad MASTER_ADDR"),
            ("MASTER_ADDR=h MASTER_PORT=1 RANK=x", "RANK is \"x\""),
            ("RANKSTORE_URL=h:1", "bad RANKSTORE_URL"),
        ] {
            let error = resolved(environment);
            assert!(error.contains(expected), "{environment}: {error}");
        }
    }
}
