//! Loads the certificates and the key.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ServerConfig};
use store_core::Result;
use store_core::backend::{TlsFiles, bad_url};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::errors::describe;
use super::verifier::Verifier;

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
    pub(super) fn load(files: &TlsFiles) -> Result<Self> {
        let pems = files.read_blocking()?;
        let [ca_path, cert_path, key_path] = files.paths();
        let unusable = |option: &str, path: Option<&Path>| {
            let path = path.unwrap_or(Path::new("")).display();
            bad_url(format!("cannot use {option}={path}"))
        };
        let (cert, key) = pems.identity.unwrap_or_default();
        let authorities = certificates(&pems.ca.unwrap_or_default());
        let authorities =
            authorities.map_err(|cause| unusable("ca", ca_path).with_source(cause))?;
        let chain =
            certificates(&cert).map_err(|cause| unusable("cert", cert_path).with_source(cause))?;
        let key = PrivateKeyDer::from_pem_slice(&key);
        let key = key.map_err(|cause| unusable("key", key_path).with_source(cause))?;
        #[allow(deprecated)] // Only for lacking post-quantum key exchange. It needs no CMake.
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = Verifier::new(authorities, &provider);
        let verifier =
            Arc::new(verifier.map_err(|cause| unusable("ca", ca_path).with_source(cause))?);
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
        configure().map_err(|cause| unusable("cert", cert_path).with_source(describe(&cause)))
    }
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, rustls::pki_types::pem::Error> {
    CertificateDer::pem_slice_iter(pem).collect()
}
