use std::collections::BTreeMap;

use bytes::Bytes;

/// The leases that were held under a prefix, when they were read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leases {
    prefix: String,
    held: BTreeMap<String, (u64, Bytes)>,
}

impl Leases {
    /// From each lease's whole name, its token and its value.
    pub fn new(
        prefix: impl Into<String>,
        held: impl IntoIterator<Item = (String, u64, Bytes)>,
    ) -> Self {
        Self {
            prefix: prefix.into(),
            held: held
                .into_iter()
                .map(|(name, token, value)| (name, (token, value)))
                .collect(),
        }
    }

    /// What their names start with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The value of a lease.
    pub fn get(&self, name: &str) -> Option<&Bytes> {
        self.held.get(name).map(|(_, value)| value)
    }

    /// Each one's name, [token](crate::Lease::token) and value, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64, &Bytes)> {
        self.held
            .iter()
            .map(|(name, (token, value))| (&**name, *token, value))
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.held.len()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(crate) fn renamed(&self, rename: impl Fn(&str) -> String) -> Self {
        let held = self
            .iter()
            .map(|(name, token, value)| (rename(name), token, value.clone()));
        Self::new(rename(&self.prefix), held)
    }
}
