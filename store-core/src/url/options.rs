use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC};

use super::percent::{decode, escape};
use super::secrets::{Secrets, is_secret, shown_value};
use crate::Result;
use crate::error::bad_url;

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
            let (name, value) = pair.split_once('=').unzip();
            let name = decode(name.unwrap_or(pair))?.trim().to_ascii_lowercase();
            // Such a name has probably swallowed its value.
            let is_run_on = name.contains(['=', ':']) || value.is_none();
            let Some(value) = value.filter(|_| !(is_run_on && is_secret(&name))) else {
                let name = match is_secret(&name) || name.contains(['=', ':']) {
                    true => "NAME",
                    false => options.shown_name(&name),
                };
                return Err(bad_url(format!(
                    "an option has no value; write {name}=VALUE with a plain =, and an & within a \
                     value as %26"
                )));
            };
            if options.peek(&name).is_some() {
                let name = options.shown_name(&name);
                return Err(bad_url(format!("the option {name} is given twice")));
            }
            options.pairs.push((name, decode(value)?));
        }
        Ok(options)
    }

    /// After a password, what looks like an option may be its tail.
    fn shown_name<'a>(&self, name: &'a str) -> &'a str {
        let mut earlier = self.pairs.iter().take_while(|(given, _)| given != name);
        match earlier.any(|(given, _)| is_secret(given)) {
            true => "NAME",
            false => name,
        }
    }

    pub(super) fn pairs(&self) -> &[(String, String)] {
        &self.pairs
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
        let which = match self.shown_name(name) == name {
            true => format!("{name:?}"),
            false => "after a password, in which an & is written %26".to_owned(),
        };
        Err(bad_url(format!(
            "unknown option {which}; {scheme}:// takes {known}"
        )))
    }
}

impl Options {
    pub(super) fn write(&self, f: &mut impl fmt::Write, secrets: Secrets) -> fmt::Result {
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
            let value = match secrets {
                Secrets::Hidden => escape(shown_value(name, value), IN_VALUE),
                Secrets::Shown => escape(value, NON_ALPHANUMERIC),
            };
            write!(f, "{separator}{}={value}", escape(name, IN_NAME))?;
        }
        Ok(())
    }
}
