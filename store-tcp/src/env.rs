//! Turns `env://` into the URL that the environment describes.

use store_core::internal::bad_url;
use store_core::{Error, Result, StoreUrl};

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
        return text.parse().map_err(|cause| blame("RANKSTORE_URL", cause));
    }

    let required = |name| {
        variable(name).ok_or_else(|| {
            bad_url(format!(
                "env:// needs RANKSTORE_URL, or MASTER_ADDR and MASTER_PORT, and {name} is not set"
            ))
        })
    };
    let (host, port) = (required("MASTER_ADDR")?, required("MASTER_PORT")?);
    let authority = match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    };
    let mut resolved = "tcp://".parse::<StoreUrl>()?.with_authority(authority);
    (resolved.endpoints(None)).map_err(|cause| blame("MASTER_ADDR or MASTER_PORT", cause))?;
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

fn blame(variable: &str, cause: Error) -> Error {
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
            ("MASTER_ADDR=h MASTER_PORT=x", "MASTER_PORT: the port"),
            ("MASTER_ADDR=h MASTER_PORT=1 RANK=x", "RANK is \"x\""),
            ("RANKSTORE_URL=h:1", "bad RANKSTORE_URL"),
        ] {
            let error = resolved(environment);
            assert!(error.contains(expected), "{environment}: {error}");
        }
    }
}
