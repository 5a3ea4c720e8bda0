//! Puts rustls's errors into words that say what to change.

use std::io;

use rustls::AlertDescription;
use store_core::ErrorKind;

pub(super) fn describe(cause: &rustls::Error) -> String {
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
