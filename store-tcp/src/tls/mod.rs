//! Mutual TLS as PyTorch does it: both sides must chain to the authority, and names are not checked.

mod choice;
mod verifier;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{AlertDescription, ClientConfig, ServerConfig};
use store_core::internal::bad_url;
use store_core::{Error, ErrorKind, Result};
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub(crate) use choice::TlsChoice;
use verifier::Verifier;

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
    fn load(paths: &TlsPaths) -> Result<Self> {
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

fn describe(cause: &rustls::Error) -> String {
    match cause {
        rustls::Error::InconsistentKeys(_) => "the key does not belong to it".into(),
        cause if cause.to_string().contains("UnsupportedCertVersion") => {
            "the certificate is of X.509 version 1; issue it with an extension, for version 3"
                .into()
        }
        cause if cause.to_string().contains("CaUsedAsEndEntity") => {
            "the certificate is marked as an authority, and is not in the ca file; issue it with basicConstraints=CA:FALSE".into()
        }
        cause => cause.to_string(),
    }
}

/// What a failed handshake means, if TLS itself refused it.
pub(crate) fn explain(failure: &io::Error) -> Option<(ErrorKind, String)> {
    Some(match failure.get_ref()?.downcast_ref()? {
        rustls::Error::AlertReceived(AlertDescription::ProtocolVersion)
        | rustls::Error::InvalidMessage(_) => (
            ErrorKind::Unreachable,
            "this side speaks TLS, and the other is plain".into(),
        ),
        rustls::Error::AlertReceived(AlertDescription::HandshakeFailure) => (
            ErrorKind::CredentialsRefused,
            "TLS failed: the other side may use a pre-shared key, or a kind of key that rankstore lacks, such as P-521".into(),
        ),
        rustls::Error::AlertReceived(alert) => (
            ErrorKind::CredentialsRefused,
            format!("the other side refused our certificate ({alert:?})"),
        ),
        cause => (
            ErrorKind::CredentialsRefused,
            format!("TLS failed: {}", describe(cause)),
        ),
    })
}
