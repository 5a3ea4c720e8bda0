use hashbrown::HashMap;

use super::messages::{Nonce, Proof, id_of};
use super::token::{Signature, Token};

/// A server's tokens, each with what it opens.
#[derive(Debug)]
pub struct Keyring<T> {
    pub(super) salt: Nonce,
    by_id: HashMap<Signature, (Token, T)>,
}

impl<T> Keyring<T> {
    /// The `salt` keeps what clients send for one token from being the same at every server.
    pub fn new(salt: Nonce) -> Self {
        let by_id = HashMap::new();
        Self { salt, by_id }
    }

    /// Takes these tokens in place of all others. Of a token that comes twice, the last counts.
    pub fn replace(&mut self, tokens: impl IntoIterator<Item = (Token, T)>) {
        let entries = tokens.into_iter();
        self.by_id = (entries.map(|entry| (id_of(&entry.0, &self.salt), entry))).collect();
    }

    pub(super) fn find(&self, proof: &Proof) -> Option<&(Token, T)> {
        self.by_id.get(&proof.id)
    }
}
