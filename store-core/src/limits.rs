use crate::{Error, ErrorKind, Result};

/// The largest arguments that a store takes. `None` means that only memory bounds them.
///
/// Every backend takes keys of 4 KiB, values of 1 MiB and 100,000 keys in one call.
///
/// ```
/// let mut limits = store_core::Limits::default();
/// limits.max_value_len = Some(4);
/// assert!(limits.check_entry("key", b"four").is_ok());
/// assert!(limits.check_entry("key", b"five!").is_err());
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes in a key or a queue's name.
    pub max_key_len: Option<usize>,
    /// Bytes in a value or a queue's item.
    pub max_value_len: Option<usize>,
    /// Keys in one call.
    pub max_keys_per_call: Option<usize>,
    /// The shortest `ttl` of a lease, if the store has leases.
    pub min_lease_ttl: Option<std::time::Duration>,
}

impl Limits {
    /// The limits of a store that bounds its keys and values, and nothing else.
    pub const fn of_lengths(max_key_len: usize, max_value_len: usize) -> Self {
        Self {
            max_key_len: Some(max_key_len),
            max_value_len: Some(max_value_len),
            max_keys_per_call: None,
            min_lease_ttl: None,
        }
    }

    /// Fails as [`ErrorKind::TooLarge`] if the key is too long.
    pub fn check_key(&self, key: &str) -> Result<()> {
        within("a key", key.len(), "bytes", self.max_key_len)
    }

    /// Fails as [`ErrorKind::TooLarge`] if a value of `len` bytes is too long.
    pub fn check_value_len(&self, len: usize) -> Result<()> {
        within("a value", len, "bytes", self.max_value_len)
    }

    /// Checks a key and its value.
    pub fn check_entry(&self, key: &str, value: &[u8]) -> Result<()> {
        self.check_key(key)?;
        self.check_value_len(value.len())
    }

    /// Checks the number of keys, and each of them.
    pub fn check_keys(&self, keys: &[&str]) -> Result<()> {
        within("a call", keys.len(), "keys", self.max_keys_per_call)?;
        keys.iter().try_for_each(|key| self.check_key(key))
    }

    /// Checks the number of pairs, and each of them.
    pub fn check_pairs(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        within("a call", pairs.len(), "keys", self.max_keys_per_call)?;
        pairs
            .iter()
            .try_for_each(|(key, value)| self.check_entry(key, value))
    }
}

fn within(what: &str, size: usize, unit: &str, limit: Option<usize>) -> Result<()> {
    match limit {
        Some(limit) if size > limit => Err(Error::new(
            ErrorKind::TooLarge,
            format!("{what} of {size} {unit} is past the limit of {limit} {unit}"),
        )),
        _ => Ok(()),
    }
}
