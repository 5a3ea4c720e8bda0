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
        let [certificates] = Self::for_hosts([&["localhost", "127.0.0.1"]]);
        certificates
    }

    /// One certificate for each list of hosts, all from one authority.
    pub fn for_hosts<const N: usize>(lists: [&[&str]; N]) -> [Self; N] {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        (authority.distinguished_name).push(DnType::CommonName, "test authority");
        let authority_key = KeyPair::generate().unwrap();
        let ca = authority.self_signed(&authority_key).unwrap();
        let issuer = Issuer::new(authority, authority_key);
        lists.map(|hosts| {
            let hosts = Vec::from_iter(hosts.iter().map(|host| host.to_string()));
            let mut leaf = CertificateParams::new(hosts).unwrap();
            leaf.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate().unwrap();
            Self::write(ca.pem(), leaf.signed_by(&key, &issuer).unwrap().pem(), &key)
        })
    }

    /// One certificate that is its own authority, as `openssl req -x509` makes it.
    pub fn self_signed() -> Self {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let cert = params.self_signed(&key).unwrap().pem();
        Self::write(cert.clone(), cert, &key)
    }

    fn write(ca: String, cert: String, key: &KeyPair) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, pem: String| {
            let path = format!("{}/{name}.pem", folder.path().display());
            std::fs::write(&path, pem).unwrap();
            path
        };
        Self {
            ca: write("ca", ca),
            cert: write("cert", cert),
            key: write("key", key.serialize_pem()),
            _folder: folder,
        }
    }

    /// The URL options of a client that shows the certificate.
    pub fn options(&self) -> String {
        format!("ca={}&cert={}&key={}", self.ca, self.cert, self.key)
    }
}
