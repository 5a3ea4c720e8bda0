//! What the two sides send. `docs/protocol.md` has their bytes.

use super::token::{Signature, Token};
use crate::HELLO_KEY;
use crate::c10d::Batch;

const CHALLENGE: &[u8] = b"rankstore/challenge ";
const PROVED: &[u8] = b"rankstore/proved ";
const ADMITTED: &[u8] = b"rankstore/admitted";
const REFUSED: &[u8] = b"rankstore/refused";

/// Random bytes that are used once.
pub type Nonce = [u8; 16];

/// A client's first bytes, and what a PyTorch server answers to them while it has no hello.
///
/// PING is too new for some servers, and a GET of a missing key makes others hang up.
pub fn greeting(has_token: bool) -> (Vec<u8>, &'static [u8]) {
    let (mut batch, marker) = (Batch::default(), if has_token { b"auth" } else { b"none" });
    batch.validate();
    batch.get_or(HELLO_KEY, marker);
    (batch.bytes, marker)
}

/// What a server asks a client to sign.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Challenge {
    /// That of the server's [`Keyring`](super::Keyring).
    pub(super) salt: Nonce,
    pub(super) nonce: Nonce,
}

/// What a client wants for its proof.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// To be served on this connection.
    #[default]
    Connect = 0,
    /// Also that its address be admitted from now on, for stock clients.
    AdmitAddress = 1,
}

/// A client's answer to a [`Challenge`].
#[derive(Clone, Debug)]
pub struct Proof {
    purpose: u8,
    /// By this the server finds the token, so that a thousand tokens cost it no more than one.
    pub(super) id: Signature,
    nonce: Nonce,
    signature: Signature,
}

pub(super) fn id_of(token: &Token, salt: &Nonce) -> Signature {
    token.sign(&[b"id", salt])
}

impl Proof {
    pub(super) const LEN: usize = 81;

    /// That the client has `token`.
    pub fn new(token: &Token, challenge: &Challenge, purpose: Purpose, nonce: Nonce) -> Self {
        let mut proof = Self {
            purpose: purpose as u8,
            id: id_of(token, &challenge.salt),
            nonce,
            signature: Signature::default(),
        };
        proof.signature = token.sign(&proof.signed(b"client", challenge));
        proof
    }

    /// As it is sent.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[self.purpose], &self.id[..], &self.nonce, &self.signature].concat()
    }

    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let (&purpose, rest) = bytes.split_first()?;
        let (&id, rest) = rest.split_first_chunk()?;
        let (&nonce, rest) = rest.split_first_chunk()?;
        Some(Self {
            purpose,
            id,
            nonce,
            signature: rest.try_into().ok()?,
        })
    }

    fn signed<'a>(&'a self, side: &'a [u8], challenge: &'a Challenge) -> [&'a [u8]; 5] {
        let purpose = std::slice::from_ref(&self.purpose);
        [
            side,
            &challenge.salt,
            &challenge.nonce,
            purpose,
            &self.nonce,
        ]
    }

    /// If the client has `token`, this gives what it wants, and the server's own proof.
    pub(super) fn verify(&self, token: &Token, challenge: &Challenge) -> Option<(Purpose, Answer)> {
        let purposes = [Purpose::Connect, Purpose::AdmitAddress];
        let purpose = (purposes.into_iter()).find(|purpose| *purpose as u8 == self.purpose)?;
        let answer = || Answer::Proved(token.sign(&self.signed(b"server", challenge)));
        (token.has_signed(&self.signed(b"client", challenge), &self.signature))
            .then(|| (purpose, answer()))
    }

    /// Whether the `answer` to this proof shows that the server has the token too.
    pub fn is_returned(&self, answer: &Answer, token: &Token, challenge: &Challenge) -> bool {
        let signed = self.signed(b"server", challenge);
        matches!(answer, Answer::Proved(signature) if token.has_signed(&signed, signature))
    }
}

/// What a server with a token sends before its hello. Each is a value of PyTorch's protocol.
#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// To a greeting with a token.
    Challenge(Challenge),
    /// To a proof that is right.
    Proved(Signature),
    /// To a wrong one, from an address that needs none.
    Admitted,
    /// To a wrong one, or to a greeting without a token. The server then hangs up.
    Refused,
}

impl Answer {
    /// `None` for any other value, such as a hello.
    pub fn parse(value: &[u8]) -> Option<Self> {
        if let Some(rest) = value.strip_prefix(CHALLENGE) {
            let (&salt, nonce) = rest.split_first_chunk()?;
            let nonce = nonce.try_into().ok()?;
            return Some(Self::Challenge(Challenge { salt, nonce }));
        }
        match value {
            ADMITTED => Some(Self::Admitted),
            REFUSED => Some(Self::Refused),
            _ => Some(Self::Proved(value.strip_prefix(PROVED)?.try_into().ok()?)),
        }
    }

    pub(super) fn write(&self, output: &mut Vec<u8>) {
        let value = match self {
            Self::Challenge(Challenge { salt, nonce }) => [CHALLENGE, salt, nonce].concat(),
            Self::Proved(signature) => [PROVED, signature].concat(),
            Self::Admitted => ADMITTED.to_vec(),
            Self::Refused => REFUSED.to_vec(),
        };
        output.extend((value.len() as u64).to_le_bytes());
        output.extend(value);
    }
}
