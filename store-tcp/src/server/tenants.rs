//! Who has a store at a server, and how much memory each gets.

use store_core::{Error, ErrorKind, Result};
use store_proto::handshake::Token;

use super::settings::Settings;

/// The tenant of the server's own token, and of the addresses that need none.
pub(super) const DEFAULT: &str = "default";
const LEAST_MEMORY: usize = 64 << 10;
const LONGEST_NAME: usize = 64;

/// The tenants of a [`Server`](crate::Server). Each has a token, and sees a store of its own.
#[derive(Clone, Debug, Default)]
pub struct Tenants(Vec<Listed>);

#[derive(Clone, Debug)]
struct Listed {
    name: String,
    token: Token,
    quota: Option<usize>,
}

/// What the server gives one store.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Allotment {
    /// A server without tenants has one store, which has no name.
    pub(super) name: Option<String>,
    pub(super) tokens: Vec<Token>,
    pub(super) memory: usize,
    pub(super) quota: Option<usize>,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

impl Tenants {
    /// Adds a tenant. Its `quota` is to it what `max_memory` is to a server without tenants.
    pub fn add(&mut self, name: &str, token: &str, quota: Option<usize>) -> Result<()> {
        // The name is part of keys in an upstream, and is shown.
        let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if name.is_empty() || name.len() > LONGEST_NAME || !name.chars().all(is_plain) {
            return Err(invalid(format!(
                "a tenant's name is up to {LONGEST_NAME} bytes of letters, digits, -, _ and dots"
            )));
        }
        let token =
            Token::new(token).ok_or_else(|| invalid(format!("{name} has a blank token")))?;
        let problem = match (self.0.iter()).find(|other| other.name == name || other.token == token)
        {
            Some(other) if other.name == name => "comes twice".into(),
            Some(other) => format!("has the token of {}", other.name),
            None if quota.is_some_and(|quota| quota < LEAST_MEMORY) => {
                "has a quota below 64KiB".into()
            }
            None => {
                let name = name.to_owned();
                self.0.push(Listed { name, token, quota });
                return Ok(());
            }
        };
        Err(invalid(format!("{name} {problem}")))
    }

    /// Divides the memory, so that no tenant can take another's. In front of an upstream, a quota is for the data
    /// that are kept there, and takes none of it.
    pub(super) fn allot(&self, settings: &Settings, has_upstream: bool) -> Result<Vec<Allotment>> {
        if self.0.is_empty() {
            return Err(invalid("there is no tenant"));
        }
        let allot = |name: &str, tokens, quota| Allotment {
            name: Some(name.to_owned()),
            tokens,
            memory: 0,
            quota,
        };
        let listed = self.0.iter();
        let listed = listed.map(|one| allot(&one.name, vec![one.token.clone()], one.quota));
        let mut all = Vec::from_iter(listed);
        let is_unlisted = |token: &Token| self.0.iter().all(|listed| listed.token != *token);
        let own = Vec::from_iter(settings.token.clone().filter(is_unlisted));
        match (all.iter_mut()).find(|one| one.name.as_deref() == Some(DEFAULT)) {
            Some(default) => default.tokens.extend(own),
            None if own.is_empty() && settings.allowed.is_empty() => {}
            None => all.push(allot(DEFAULT, own, None)),
        }
        let fixed = |one: &Allotment| one.quota.filter(|_| !has_upstream);
        let promised = (all.iter().filter_map(fixed)).fold(0, usize::saturating_add);
        let others = all.iter().filter(|one| fixed(one).is_none()).count();
        let needed = promised.saturating_add(others * LEAST_MEMORY);
        if needed > settings.max_memory {
            return Err(invalid(format!(
                "the tenants need {needed} bytes together, and --max-memory is {}; raise that, or lower \
                 their quotas",
                settings.max_memory
            )));
        }
        for one in &mut all {
            one.memory = fixed(one).unwrap_or_else(|| (settings.max_memory - promised) / others);
        }
        Ok(all)
    }
}

impl Allotment {
    /// For a server without tenants.
    pub(super) fn of_all(settings: &Settings) -> Self {
        Self {
            name: None,
            tokens: Vec::from_iter(settings.token.clone()),
            memory: settings.max_memory,
            quota: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn those_without_a_quota_share_what_the_quotas_leave() {
        let mut tenants = Tenants::default();
        tenants.add("vision", "v", Some(1 << 30)).unwrap();
        tenants.add("speech", "s", None).unwrap();
        let memories = |token, has_upstream| {
            let (token, max_memory) = (Token::new(token), 3 << 30);
            let settings = Settings {
                token,
                max_memory,
                ..Settings::default()
            };
            let all = tenants.allot(&settings, has_upstream).unwrap();
            Vec::from_iter(all.iter().map(|one| one.memory >> 20))
        };
        assert_eq!(memories("", false), [1024, 2048]);
        assert_eq!(memories("v", false), [1024, 2048]);
        assert_eq!(memories("own", false), [1024, 1024, 1024]);
        assert_eq!(memories("", true), [1536, 1536]);
    }
}
