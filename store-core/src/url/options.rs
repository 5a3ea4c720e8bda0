use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use percent_encoding::{AsciiSet, CONTROLS};

use super::{HIDDEN, bad_url, decode, escape};
use crate::Result;

/// A URL's query, and the names that were asked for.
#[derive(Clone, Default)]
pub(super) struct Options {
    pairs: Vec<(String, String)>,
    /// Shared among clones, so that the registry sees what a factory read from its copy.
    known: Arc<Mutex<BTreeSet<String>>>,
}

impl Options {
    pub(super) fn parse(query: &str) -> Result<Self> {
        let mut options = Self::default();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let Some((name, value)) = pair.split_once('=') else {
                // After a password, this may be its tail.
                let after_secret = options.pairs.iter().any(|(name, _)| is_secret(name));
                let name = if after_secret { "NAME" } else { pair };
                return Err(bad_url(format!(
                    "an option has no value; write {name}=VALUE, and an & within a value as %26"
                )));
            };
            let name = decode(name)?.trim().to_ascii_lowercase();
            if options.peek(&name).is_some() {
                return Err(bad_url(format!("the option {name} is given twice")));
            }
            options.pairs.push((name, decode(value)?));
        }
        Ok(options)
    }

    pub(super) fn peek(&self, name: &str) -> Option<&str> {
        let (_, value) = self.pairs.iter().find(|(given, _)| given == name)?;
        Some(value)
    }

    pub(super) fn read(&self, name: &str) -> Option<&str> {
        self.known.lock().insert(name.to_owned());
        self.peek(name)
    }

    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        let value = self.read(name).map(str::to_owned);
        self.pairs.retain(|(given, _)| given != name);
        value
    }

    pub(super) fn set(&mut self, name: &str, value: String) {
        match self.pairs.iter_mut().find(|(given, _)| given == name) {
            Some((_, old)) => *old = value,
            None => self.pairs.push((name.to_owned(), value)),
        }
    }

    pub(super) fn forget_reads(&mut self) {
        self.known = Arc::default();
    }

    pub(super) fn unread(&self) -> Vec<(&str, &str)> {
        let known = self.known.lock();
        let unread = self.pairs.iter().filter(|(name, _)| !known.contains(name));
        unread.map(|(name, value)| (&**name, &**value)).collect()
    }

    pub(super) fn reject_unread(&self, scheme: &str) -> Result<()> {
        let Some(&(name, _)) = self.unread().first() else {
            return Ok(());
        };
        let known = Vec::from_iter(self.known.lock().iter().cloned()).join(", ");
        Err(bad_url(format!(
            "unknown option {name:?}; {scheme}:// takes {known}"
        )))
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const IN_VALUE: &AsciiSet = &CONTROLS
            .add(b'%')
            .add(b'&')
            .add(b'@')
            .add(b' ')
            .add(b'?')
            .add(b';');
        const IN_NAME: &AsciiSet = &IN_VALUE.add(b'=');
        for (index, (name, value)) in self.pairs.iter().enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            let value = escape(shown_value(name, value), IN_VALUE);
            write!(f, "{separator}{}={value}", escape(name, IN_NAME))?;
        }
        Ok(())
    }
}

pub(super) fn shown_value<'a>(name: &str, value: &'a str) -> &'a str {
    if is_secret(name) { HIDDEN } else { value }
}

pub(super) fn is_secret(name: &str) -> bool {
    ["pass", "secret", "token", "psk"]
        .iter()
        .any(|word| name.contains(word))
}
