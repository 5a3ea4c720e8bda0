use std::path::PathBuf;

use store_core::backend::{TlsFiles, bad_url, off_runtime};
use store_core::{Error, ErrorKind, Result, StoreUrl};

use super::config::Tls;

const VARIABLE_PREFIX: &str = "TORCH_TCPSTORE_TLS_";

/// What a URL or a server's builder asks for. As in PyTorch, the environment applies only where they name
/// no file.
#[derive(Clone, Debug, Default)]
pub(crate) struct TlsChoice {
    asked: Option<TlsFiles>,
    is_off: bool,
}

impl TlsChoice {
    pub(crate) fn of_files(files: TlsFiles) -> Self {
        Self {
            asked: Some(files),
            is_off: false,
        }
    }

    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        Ok(Self {
            asked: TlsFiles::from_url(url, false)?,
            is_off: url.bool_option("tls")? == Some(false),
        })
    }

    fn resolve(self, read: impl Fn(&str) -> Option<PathBuf>) -> Result<Option<TlsFiles>> {
        let named = self.asked.as_ref().map_or([None; 3], TlsFiles::paths);
        let named = named.map(|path| path.map(PathBuf::from));
        if let Some(files) = all_or_none(named, "the options ca, cert and key")? {
            return Ok(Some(files));
        }
        let variable = |name: &str| {
            read(&format!("{VARIABLE_PREFIX}{name}")).filter(|value| *value != PathBuf::new())
        };
        if let Some(name) = (["PSK", "PSK_FILE"].into_iter()).find(|name| variable(name).is_some())
        {
            let message = format!(
                "{VARIABLE_PREFIX}{name} sets a pre-shared key, which rankstore cannot use; use \
                 certificates, by {VARIABLE_PREFIX}CA, _CERT and _KEY"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let names = format!("{VARIABLE_PREFIX}CA, _CERT and _KEY");
        let files = match self.is_off {
            true => None,
            false => all_or_none(["CA", "CERT", "KEY"].map(variable), &names)?,
        };
        let demand = match variable("REQUIRE").is_some_and(|value| value != *"0") {
            true => Some(format!("{VARIABLE_PREFIX}REQUIRE")),
            false => self.asked.map(|_| "tls=true".into()),
        };
        match (files, demand) {
            (None, Some(demand)) => Err(bad_url(format!(
                "{demand} asks for TLS, but no ca, cert and key are given"
            ))),
            (files, _) => Ok(files),
        }
    }

    fn files(self) -> Result<Option<TlsFiles>> {
        self.resolve(|name| std::env::var_os(name).map(PathBuf::from))
    }

    /// `None` means plain text.
    pub(crate) fn load(self) -> Result<Option<Tls>> {
        self.files()?.as_ref().map(Tls::load).transpose()
    }

    pub(crate) async fn load_off_runtime(self) -> Result<Option<Tls>> {
        let Some(files) = self.files()? else {
            return Ok(None);
        };
        off_runtime(move || Tls::load(&files).map(Some)).await
    }
}

fn all_or_none(paths: [Option<PathBuf>; 3], names: &str) -> Result<Option<TlsFiles>> {
    match paths {
        [Some(ca), Some(cert), Some(key)] => Ok(Some(TlsFiles::mutual(ca, cert, key))),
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
            ("", "CA=a CERT=b KEY=c REQUIRE=1", r#"("b", "c")"#),
            ("ca=x&cert=y&key=z", "CA=a CERT=b KEY=c", r#"("y", "z")"#),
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
