use std::path::PathBuf;

use crate::error::bad_url;
use crate::internal::off_runtime;
use crate::{Error, Result, StoreUrl};

/// What the URL options `tls`, `ca`, `cert` and `key` ask of a client.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    ca: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
}

/// The contents of [`TlsFiles`].
#[derive(Clone)]
#[non_exhaustive]
pub struct TlsPems {
    /// The authorities to trust. `None` means the system's.
    pub ca: Option<Vec<u8>>,
    /// The client's certificate, and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl std::fmt::Debug for TlsPems {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TlsPems").finish_non_exhaustive()
    }
}

impl TlsFiles {
    /// `None` means plain text. Naming a file asks for TLS, as a scheme does with `is_implied`.
    pub fn from_url(url: &StoreUrl, is_implied: bool) -> Result<Option<Self>> {
        let [ca, cert, key] = ["ca", "cert", "key"].map(|name| url.option(name).map(PathBuf::from));
        if cert.is_some() != key.is_some() {
            return Err(bad_url("the options cert and key go together; give both"));
        }
        let is_implied = is_implied || ca.is_some() || cert.is_some();
        let identity = cert.zip(key);
        match url.bool_option("tls")? {
            Some(false) if is_implied => Err(bad_url(
                "tls=false contradicts the scheme, ca or cert, which ask for TLS",
            )),
            asked => Ok(asked.unwrap_or(is_implied).then_some(Self { ca, identity })),
        }
    }

    /// Reads the files, if there are any, off the runtime.
    pub async fn read(files: Option<Self>) -> Result<Option<TlsPems>> {
        let Some(Self { ca, identity }) = files else {
            return Ok(None);
        };
        off_runtime(move || {
            let ca = ca.map(|ca| read_pem("ca", ca, "CERTIFICATE"));
            let identity = identity.map(|(cert, key)| {
                let cert = read_pem("cert", cert, "CERTIFICATE")?;
                Ok::<_, Error>((cert, read_pem("key", key, "PRIVATE KEY")?))
            });
            Ok(Some(TlsPems {
                ca: ca.transpose()?,
                identity: identity.transpose()?,
            }))
        })
        .await
    }
}

fn read_pem(option: &str, path: PathBuf, label: &str) -> Result<Vec<u8>> {
    let unusable = || bad_url(format!("cannot use {option}={}", path.display()));
    let pem = std::fs::read(&path).map_err(|cause| unusable().with_source(cause))?;
    match String::from_utf8_lossy(&pem).contains(&format!("{label}-----")) {
        true => Ok(pem),
        false => Err(unusable().with_source(format!("it has no {label} in PEM form"))),
    }
}
