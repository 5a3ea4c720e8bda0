use std::path::PathBuf;

use store_core::backend::bad_url;
use store_core::internal::off_runtime;
use store_core::{Error, ErrorKind, Result, StoreUrl};

use super::config::{Tls, TlsPaths};

const VARIABLE_PREFIX: &str = "TORCH_TCPSTORE_TLS_";

/// As in PyTorch, the environment applies only where nothing is given.
#[derive(Clone, Debug, Default)]
pub(crate) enum TlsChoice {
    #[default]
    AsInEnvironment,
    OnAsInEnvironment,
    Off,
    On(TlsPaths),
}

impl TlsChoice {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        let given = ["ca", "cert", "key"].map(|name| url.option(name).map(PathBuf::from));
        let paths = all_or_none(given, "the options ca, cert and key")?;
        Ok(match (url.bool_option("tls")?, paths) {
            (Some(false), Some(_)) => {
                return Err(bad_url("tls=false contradicts ca, cert and key"));
            }
            (_, Some(paths)) => Self::On(paths),
            (Some(true), None) => Self::OnAsInEnvironment,
            (Some(false), None) => Self::Off,
            (None, None) => Self::AsInEnvironment,
        })
    }

    fn resolve(self, read: impl Fn(&str) -> Option<PathBuf>) -> Result<Option<TlsPaths>> {
        let variable = |name: &str| {
            read(&format!("{VARIABLE_PREFIX}{name}")).filter(|value| *value != PathBuf::new())
        };
        let is_asked_for = matches!(self, Self::OnAsInEnvironment);
        let paths = match self {
            Self::On(paths) => Some(paths),
            choice => {
                if let Some(name) = ["PSK", "PSK_FILE"]
                    .into_iter()
                    .find(|name| variable(name).is_some())
                {
                    let message = format!(
                        "{VARIABLE_PREFIX}{name} sets a pre-shared key, which rankstore cannot use; use \
                         certificates, by {VARIABLE_PREFIX}CA, _CERT and _KEY"
                    );
                    return Err(Error::new(ErrorKind::Unsupported, message));
                }
                let names = format!("{VARIABLE_PREFIX}CA, _CERT and _KEY");
                match choice {
                    Self::Off => None,
                    _ => all_or_none(["CA", "CERT", "KEY"].map(variable), &names)?,
                }
            }
        };
        let demand = match variable("REQUIRE").is_some_and(|value| value != *"0") {
            true => Some(format!("{VARIABLE_PREFIX}REQUIRE")),
            false => is_asked_for.then(|| "tls=true".into()),
        };
        match (paths, demand) {
            (None, Some(demand)) => Err(bad_url(format!(
                "{demand} asks for TLS, but no ca, cert and key are given"
            ))),
            (paths, _) => Ok(paths),
        }
    }

    fn paths(self) -> Result<Option<TlsPaths>> {
        self.resolve(|name| std::env::var_os(name).map(PathBuf::from))
    }

    /// `None` means plain text.
    pub(crate) fn load(self) -> Result<Option<Tls>> {
        self.paths()?.as_ref().map(Tls::load).transpose()
    }

    pub(crate) async fn load_off_runtime(self) -> Result<Option<Tls>> {
        let Some(paths) = self.paths()? else {
            return Ok(None);
        };
        off_runtime(move || Tls::load(&paths).map(Some)).await
    }
}

fn all_or_none(paths: [Option<PathBuf>; 3], names: &str) -> Result<Option<TlsPaths>> {
    match paths {
        [Some(ca), Some(cert), Some(key)] => Ok(Some(TlsPaths { ca, cert, key })),
        [None, None, None] => Ok(None),
        _ => Err(bad_url(format!(
            "TLS is mutual here, so {names} go together; give all three"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_asks_for_tls_falls_back_to_plain_text() {
        for (options, variables, expected) in [
            ("", "", "None"),
            ("", "CA= REQUIRE=0", "None"),
            ("tls=false", "CA=a CERT=b KEY=c", "None"),
            ("", "CA=a CERT=b KEY=c REQUIRE=1", r#"key: "c""#),
            ("ca=x&cert=y&key=z", "CA=a CERT=b KEY=c", r#"key: "z""#),
            (
                "",
                "CA=a CERT=b KEY=c PSK=hunter2",
                "TLS_PSK sets a pre-shared key",
            ),
            ("tls=false", "PSK=hunter2", "TLS_PSK sets"),
            ("", "PSK_FILE=f", "TLS_PSK_FILE sets"),
            ("", "CERT=b", "give all three"),
            ("ca=x", "CERT=b KEY=c", "give all three"),
            ("tls=true", "", "tls=true asks"),
            ("tls=false", "REQUIRE=1", "REQUIRE asks"),
        ] {
            let read = |name: &str| {
                let mut variables = variables.split(' ').filter_map(|v| v.split_once('='));
                variables.find_map(|(set, value)| {
                    (name == format!("{VARIABLE_PREFIX}{set}")).then(|| value.into())
                })
            };
            let choice = TlsChoice::from_url(&format!("tcp://h:1?{options}").parse().unwrap());
            let outcome = format!("{:?}", choice.and_then(|choice| choice.resolve(read)));
            assert!(
                outcome.contains(expected) && !outcome.contains("hunter2"),
                "{options} {variables}: {outcome}"
            );
        }
    }
}
