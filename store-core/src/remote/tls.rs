use std::path::{Path, PathBuf};

use super::off_runtime;
use crate::error::bad_url;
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

    /// For mutual TLS with files that no URL names.
    #[doc(hidden)]
    pub fn mutual(ca: PathBuf, cert: PathBuf, key: PathBuf) -> Self {
        Self {
            ca: Some(ca),
            identity: Some((cert, key)),
        }
    }

    /// The files that are named, in the order `ca`, `cert`, `key`.
    #[doc(hidden)]
    pub fn paths(&self) -> [Option<&Path>; 3] {
        let (cert, key) = (self.identity.as_ref().map(|(cert, key)| (&**cert, &**key))).unzip();
        [self.ca.as_deref(), cert, key]
    }

    /// Reads the files, if there are any, off the runtime.
    pub async fn read(files: Option<Self>) -> Result<Option<TlsPems>> {
        match files {
            Some(files) => off_runtime(move || files.read_blocking().map(Some)).await,
            None => Ok(None),
        }
    }

    /// Reads the files on this thread.
    #[doc(hidden)]
    pub fn read_blocking(&self) -> Result<TlsPems> {
        let ca = (self.ca.as_ref()).map(|ca| read_pem("ca", ca, "CERTIFICATE"));
        let identity = self.identity.as_ref().map(|(cert, key)| {
            let cert = read_pem("cert", cert, "CERTIFICATE")?;
            Ok::<_, Error>((cert, read_pem("key", key, "PRIVATE KEY")?))
        });
        Ok(TlsPems {
            ca: ca.transpose()?,
            identity: identity.transpose()?,
        })
    }
}

fn read_pem(option: &str, path: &Path, label: &str) -> Result<Vec<u8>> {
    let unusable = || bad_url(format!("cannot use {option}={}", path.display()));
    let pem = std::fs::read(path).map_err(|cause| unusable().with_source(cause))?;
    match String::from_utf8_lossy(&pem).contains(&format!("{label}-----")) {
        true => Ok(pem),
        false => Err(unusable().with_source(format!("it has no {label} in PEM form"))),
    }
}
