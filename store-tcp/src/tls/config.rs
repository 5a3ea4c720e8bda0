//! Loads the certificates and the key.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ServerConfig};
use store_core::backend::bad_url;
use store_core::{Error, Result};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::errors::describe;
use super::verifier::Verifier;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TlsPaths {
    pub(crate) ca: PathBuf,
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
}

/// One certificate serves for both ends, since a host is its own client.
pub(crate) struct Tls {
    pub(crate) connector: TlsConnector,
    pub(crate) acceptor: TlsAcceptor,
}

impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Tls")
    }
}

impl Tls {
    pub(super) fn load(paths: &TlsPaths) -> Result<Self> {
        let (authorities, chain) = (
            certificates("authority", &paths.ca)?,
            certificates("certificate", &paths.cert)?,
        );
        let key = PrivateKeyDer::from_pem_file(&paths.key);
        let key = key.map_err(|cause| unusable("key", &paths.key).with_source(cause))?;
        #[allow(deprecated)] // Only for lacking post-quantum key exchange. It needs no CMake.
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = Verifier::new(authorities, &provider);
        let verifier = Arc::new(
            verifier.map_err(|cause| unusable("authority", &paths.ca).with_source(cause))?,
        );
        let configure = || {
            let mut client = ClientConfig::builder_with_provider(Arc::clone(&provider))
                .with_safe_default_protocol_versions()?
                .dangerous()
                .with_custom_certificate_verifier(verifier.clone())
                .with_client_auth_cert(chain.clone(), key.clone_key())?;
            // So that each connection checks the certificates afresh.
            client.resumption = rustls::client::Resumption::disabled();
            let server = ServerConfig::builder_with_provider(Arc::clone(&provider))
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(verifier.clone())
                .with_single_cert(chain.clone(), key.clone_key())?;
            Ok(Self {
                connector: Arc::new(client).into(),
                acceptor: Arc::new(server).into(),
            })
        };
        configure()
            .map_err(|cause| unusable("certificate", &paths.cert).with_source(describe(&cause)))
    }
}

fn unusable(what: &str, path: &Path) -> Error {
    bad_url(format!("cannot use the TLS {what} {}", path.display()))
}

fn certificates(what: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => {
            Err(unusable(what, path).with_source("it has no certificate in PEM form"))
        }
        found => found.map_err(|cause| unusable(what, path).with_source(cause)),
    }
}
