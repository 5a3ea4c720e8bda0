//! The server's side of the handshake.

use std::sync::LazyLock;

use super::keyring::Keyring;
use super::messages::{Answer, Challenge, Nonce, Proof, Purpose, greeting};

/// Without a token, and with one. They are of one length.
static GREETINGS: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| [false, true].map(|t| greeting(t).0));
const VALIDATE_LEN: usize = 5;

/// What a connection has turned out to be.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict<T> {
    /// It has proved the token that opens this.
    Proved(T, Purpose),
    /// It has not, and its address needs none.
    Admitted,
    /// It has none, as a stock client never does.
    NoToken,
    /// Its proof is wrong.
    WrongToken,
}

/// Reads a new connection's first bytes. It keeps at most one proof's worth, and computes at most two signatures.
#[derive(Debug)]
pub struct Gate {
    nonce: Nonce,
    needs_token: bool,
    forgives_wrong_token: bool,
    is_challenged: bool,
    received: [u8; Proof::LEN],
    len: usize,
}

impl Gate {
    /// For a client that gets in only with a token.
    pub fn new(nonce: Nonce) -> Self {
        Self {
            nonce,
            needs_token: true,
            forgives_wrong_token: false,
            is_challenged: false,
            received: [0; Proof::LEN],
            len: 0,
        }
    }

    /// For a client whose address gets in without one, and if it `forgives_wrong_token`, also with a wrong one.
    pub fn for_admitted(nonce: Nonce, forgives_wrong_token: bool) -> Self {
        Self {
            needs_token: false,
            forgives_wrong_token,
            ..Self::new(nonce)
        }
    }

    /// Where the client's next bytes go. It ends with the message that is due, so nothing beyond that is read.
    pub fn unfilled(&mut self) -> &mut [u8] {
        let end = match self.is_challenged {
            true => Proof::LEN,
            false => GREETINGS[0].len(),
        };
        &mut self.received[self.len..end]
    }

    /// So many more bytes have come. What there is to send goes to `output`. Stop at the first verdict.
    pub fn advance<T: Clone>(
        &mut self,
        len: usize,
        keyring: &Keyring<T>,
        output: &mut Vec<u8>,
    ) -> Option<Verdict<T>> {
        self.len += len;
        let (is_whole, (salt, nonce)) = (self.unfilled().is_empty(), (keyring.salt, self.nonce));
        let (received, challenge) = (&self.received[..self.len], Challenge { salt, nonce });
        let may_be = |has_token: bool| GREETINGS[usize::from(has_token)].starts_with(received);
        let (answer, verdict) = match (self.is_challenged, is_whole) {
            (true, false) => return None,
            (true, true) => self.judge(keyring, &challenge),
            (false, false) if may_be(true) => return None,
            (false, true) if may_be(true) => {
                (self.is_challenged, self.len) = (true, 0);
                Answer::Challenge(challenge).write(output);
                return None;
            }
            (false, _) if !self.needs_token => return Some(Verdict::Admitted),
            (false, false) if may_be(false) => return None,
            (false, true) if may_be(false) => (Answer::Refused, Verdict::NoToken),
            // A stock client would take any bytes for the reply to its request.
            (false, _) => return Some(Verdict::NoToken),
        };
        answer.write(output);
        Some(verdict)
    }

    fn judge<T: Clone>(&self, keyring: &Keyring<T>, challenge: &Challenge) -> (Answer, Verdict<T>) {
        let proved = Proof::parse(&self.received).and_then(|proof| {
            let (token, opened) = keyring.find(&proof)?;
            let (purpose, answer) = proof.verify(token, challenge)?;
            Some((answer, Verdict::Proved(opened.clone(), purpose)))
        });
        proved.unwrap_or(match self.forgives_wrong_token {
            true => (Answer::Admitted, Verdict::Admitted),
            false => (Answer::Refused, Verdict::WrongToken),
        })
    }

    /// Whether a client that has fallen silent is to be served. A stock one may be so for long after its VALIDATE.
    pub fn admits_silence(&self) -> bool {
        !self.needs_token && !self.is_challenged && self.len >= VALIDATE_LEN
    }

    /// The requests that the client has sent, with which serving it begins.
    pub fn requests(&self) -> &[u8] {
        match self.is_challenged {
            true => &GREETINGS[1],
            false => &self.received[..self.len],
        }
    }
}
