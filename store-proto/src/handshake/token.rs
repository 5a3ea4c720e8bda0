use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

pub(super) type Signature = [u8; 32];

/// A secret that a client and a server share. It has no way to be shown.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(Arc<str>);

impl Token {
    /// Drops the space and the quotes that files of variables leave around it. `None` if nothing is left.
    pub fn new(text: &str) -> Option<Self> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\"'".contains(c));
        (!text.is_empty()).then(|| Self(text.into()))
    }

    /// Whether trying all texts of its length would soon find it.
    pub fn is_short(&self) -> bool {
        self.0.len() < 16
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.0.as_bytes()).expect("HMAC takes a key of any length");
        parts.iter().fold(mac, Mac::chain_update)
    }

    pub(super) fn sign(&self, parts: &[&[u8]]) -> Signature {
        self.mac(parts).finalize().into_bytes().into()
    }

    /// Its time does not tell how much of the signature is right.
    pub(super) fn has_signed(&self, parts: &[&[u8]], signature: &Signature) -> bool {
        self.mac(parts).verify_slice(signature).is_ok()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(***)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_signs_as_the_second_case_of_rfc_4231_does() {
        let token = Token::new("\u{feff} \"Jefe\"\r\n").unwrap();
        assert_eq!(
            hex::encode(token.sign(&[b"what do ya want ", b"for nothing?"])),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
        );
        assert_eq!(Token::new(" '' "), None);
    }
}
