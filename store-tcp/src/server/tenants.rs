//! Who has a store at a server, and how much memory each gets.

use std::cmp::Reverse;

use store_core::{Error, ErrorKind, Result};
use store_proto::handshake::Token;

use super::settings::Settings;
use crate::status::size;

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

    pub(super) fn lists(&self, token: &Token) -> bool {
        self.0.iter().any(|listed| listed.token == *token)
    }

    /// Divides the memory, so that no tenant can take another's. What one has `stored` is promised to no other.
    /// In front of an upstream, a quota is for the data that are kept there, and takes none of the memory.
    pub(super) fn allot(
        &self,
        settings: &Settings,
        has_upstream: bool,
        stored: impl Fn(&Allotment) -> usize,
    ) -> Result<Vec<Allotment>> {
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
        let own = Vec::from_iter(settings.token.clone().filter(|token| !self.lists(token)));
        match (all.iter_mut()).find(|one| one.name.as_deref() == Some(DEFAULT)) {
            Some(default) => default.tokens.extend(own),
            None if own.is_empty() && settings.allowed.is_empty() => {}
            None => all.push(allot(DEFAULT, own, None)),
        }
        let fixed = |one: &Allotment| one.quota.filter(|_| !has_upstream);
        let least = |one: &Allotment| fixed(one).unwrap_or(LEAST_MEMORY);
        let mut taken = 0;
        for one in &all {
            let needed = least(one).max(stored(one));
            if needed > settings.max_memory - taken {
                return Err(invalid(format!(
                    "{} needs {}, and --max-memory of {} has no room for that beside the {} of the tenants before \
                     it; raise --max-memory, lower quotas, or delete data",
                    one.name.as_deref().unwrap_or_default(),
                    size(needed as u64),
                    size(settings.max_memory as u64),
                    size(taken as u64)
                )));
            }
            taken += needed;
        }
        // Those with a quota come first, and then the fullest, so that each leaves the later ones enough.
        all.sort_by_key(|one| (fixed(one).is_none(), Reverse(stored(one))));
        let (mut left, count) = (settings.max_memory, all.len());
        for (place, one) in all.iter_mut().enumerate() {
            one.memory = fixed(one).unwrap_or(left / (count - place));
            left = left.saturating_sub(one.memory.max(stored(one)));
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
            let all = tenants.allot(&settings, has_upstream, |_| 0).unwrap();
            Vec::from_iter(all.iter().map(|one| one.memory >> 20))
        };
        assert_eq!(memories("", false), [1024, 2048]);
        assert_eq!(memories("v", false), [1024, 2048]);
        assert_eq!(memories("own", false), [1024, 1024, 1024]);
        assert_eq!(memories("", true), [1536, 1536]);
    }

    #[test]
    fn what_a_tenant_has_stored_is_promised_to_no_other() {
        let memories = |quota: usize, stored: [usize; 3]| {
            let mut tenants = Tenants::default();
            for (name, quota) in [("0", Some(quota << 20)), ("1", None), ("2", None)] {
                tenants.add(name, name, quota).unwrap();
            }
            let settings = Settings {
                max_memory: 100 << 20,
                ..Settings::default()
            };
            let place = |one: &Allotment| one.name.as_ref().unwrap().parse::<usize>().unwrap();
            let mut all = tenants
                .allot(&settings, false, |one| stored[place(one)] << 20)
                .ok()?;
            all.sort_by_key(place);
            Some(Vec::from_iter(all.iter().map(|one| one.memory >> 20)))
        };
        assert_eq!(memories(20, [10, 30, 0]).unwrap(), [20, 40, 40]);
        assert_eq!(memories(20, [60, 0, 0]).unwrap(), [20, 20, 20]);
        assert_eq!(memories(20, [0, 0, 70]).unwrap(), [20, 10, 40]);
        assert_eq!(memories(40, [0, 0, 70]), None);
    }
}
