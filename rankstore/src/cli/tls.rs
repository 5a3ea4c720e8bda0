//! The TLS flags, which clients and the server share.

#[derive(clap::Args)]
pub struct Tls {
    /// The authority that the other side's certificate must come from, in PEM
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_ca: Option<String>,
    /// This side's certificate
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_cert: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_key: Option<String>,
}

impl Tls {
    pub fn is_given(&self) -> bool {
        self.tls_ca.is_some() || self.tls_cert.is_some() || self.tls_key.is_some()
    }
}
