use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tempfile::TempDir;

/// A new authority, and a certificate from it that serves as both server's and client's on loopback.
#[derive(Debug)]
pub struct Certificates {
    /// The path of the authority's certificate.
    pub ca: String,
    /// The path of the certificate.
    pub cert: String,
    /// The path of its key.
    pub key: String,
    _folder: TempDir,
}

impl Certificates {
    /// Writes them to a temporary folder.
    pub fn generate() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        (authority.distinguished_name).push(DnType::CommonName, "test authority");
        let (authority_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let ca = authority.self_signed(&authority_key).unwrap();
        let mut leaf = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
        leaf.use_authority_key_identifier_extension = true;
        let cert = leaf.signed_by(&key, &Issuer::new(authority, authority_key));

        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, pem: String| {
            let path = format!("{}/{name}.pem", folder.path().display());
            std::fs::write(&path, pem).unwrap();
            path
        };
        Self {
            ca: write("ca", ca.pem()),
            cert: write("cert", cert.unwrap().pem()),
            key: write("key", key.serialize_pem()),
            _folder: folder,
        }
    }

    /// The URL options of a client that shows the certificate.
    pub fn options(&self) -> String {
        format!("ca={}&cert={}&key={}", self.ca, self.cert, self.key)
    }
}
