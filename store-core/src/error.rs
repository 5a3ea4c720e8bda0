use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::text::escaped;

/// The result of a store call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The classes of failure that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The deadline passed.
    Timeout,
    /// The store lacks the capability that was asked for.
    Unsupported,
    /// The URL, one of its options, or the environment behind it is wrong.
    BadUrl,
    /// `add` met a value that is no integer, or its sum does not fit an `i64`.
    NotAnInteger,
    /// A key, a value or a list of keys is past one of the store's [`Limits`](crate::Limits).
    TooLarge,
    /// No connection to the store could be made.
    Unreachable,
    /// A connection broke and could not be restored, or broke during a write.
    ConnectionLost,
    /// The store came back without its data. The handle keeps failing this way.
    StoreReset,
    /// The handle was closed.
    Closed,
    /// The store refused the credentials.
    CredentialsRefused,
    /// What the store holds or sent is not in the format it should be.
    CorruptData,
    /// The operating system or the store reported some other failure.
    Io,
    /// An argument makes no sense, such as a rank that is out of range.
    InvalidArgument,
    /// The ranks of a group differ in their world size, or in the call that they make.
    Disagreement,
    /// A newer process has claimed this rank, or the ledger has been started again.
    Superseded,
    /// The round is so old that its result has been removed.
    Expired,
    /// The generation of a membership has ended. The text has the first cause.
    Aborted,
}

/// Why a store call failed.
///
/// The text is meant for people and is complete in itself: it has all the causes and the store's URL,
/// without its password, on one line and with control characters escaped. Programs look at [`kind`](Self::kind),
/// [`missing_keys`](Self::missing_keys) and [`outcome_unknown`](Self::outcome_unknown).
///
/// ```
/// use store_core::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::ConnectionLost, "the link went down").with_unknown_outcome();
/// assert_eq!(error.kind(), ErrorKind::ConnectionLost);
/// assert!(error.outcome_unknown());
/// ```
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    store: Option<String>,
    missing_keys: Arc<[String]>,
    missing_ranks: Arc<[u32]>,
    unknown_option: Option<String>,
    address_in_use: Option<(String, u16)>,
    outcome_unknown: bool,
    is_unanswered: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of the given kind. The message says what failed, and must hold no password.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            store: None,
            missing_keys: Arc::default(),
            missing_ranks: Arc::default(),
            unknown_option: None,
            address_in_use: None,
            outcome_unknown: false,
            is_unanswered: false,
            source: None,
        }))
    }

    /// A timeout that states the time waited.
    pub fn timeout(waited: Duration) -> Self {
        Self::new(ErrorKind::Timeout, "").after(waited)
    }

    /// Restates the time that a timeout waited.
    pub(crate) fn after(mut self, waited: Duration) -> Self {
        self.0.message = format!("timed out after {:.3}s", waited.as_secs_f64());
        self
    }

    /// Marks a deadline of our own that passed while the store owed an answer.
    pub(crate) fn unanswered(mut self) -> Self {
        self.0.is_unanswered = true;
        self
    }

    /// Names the store, unless one is named.
    pub(crate) fn or_store(mut self, url: &impl fmt::Display) -> Self {
        self.0.store.get_or_insert_with(|| url.to_string());
        self
    }

    /// Attaches the underlying cause.
    #[must_use]
    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        self.0.source = Some(Arc::from(source.into()));
        self
    }

    /// Names the store, by a URL without its password.
    #[must_use]
    pub fn with_store(mut self, url: impl Into<String>) -> Self {
        self.0.store = Some(url.into());
        self
    }

    /// Sets the keys that were not confirmed present. Repeats are dropped.
    #[must_use]
    pub fn with_missing_keys<K: AsRef<str>>(mut self, keys: &[K]) -> Self {
        let mut seen = std::collections::HashSet::new();
        let keys = keys.iter().map(K::as_ref).filter(|key| seen.insert(*key));
        self.0.missing_keys = keys.map(str::to_owned).collect();
        self
    }

    /// Sets the ranks that did not come. The message should name them too.
    #[must_use]
    pub fn with_missing_ranks(mut self, ranks: &[u32]) -> Self {
        self.0.missing_ranks = ranks.into();
        self
    }

    /// Sets the option that the URL's scheme does not take. The message should name it too.
    pub(crate) fn with_unknown_option(mut self, name: Option<&str>) -> Self {
        self.0.unknown_option = name.map(str::to_owned);
        self
    }

    /// Sets the address on which another server listens. The message should name it too.
    #[doc(hidden)]
    #[must_use]
    pub fn with_address_in_use(mut self, host: impl Into<String>, port: u16) -> Self {
        self.0.address_in_use = Some((host.into(), port));
        self
    }

    /// Marks the failed call as a write that may have been applied.
    #[must_use]
    pub fn with_unknown_outcome(mut self) -> Self {
        self.0.outcome_unknown = true;
        self
    }

    /// For an error that becomes the cause of another, which says so itself.
    pub(crate) fn with_known_outcome(mut self) -> Self {
        self.0.outcome_unknown = false;
        self
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For a wait that timed out, the keys not confirmed present, in the caller's order.
    pub fn missing_keys(&self) -> &[String] {
        &self.0.missing_keys
    }

    /// For a group's call that timed out, the ranks that did not come, in order. For a generation that
    /// has ended, those that were lost.
    pub fn missing_ranks(&self) -> &[u32] {
        &self.0.missing_ranks
    }

    /// For a URL with an option that its scheme does not take, that option's name. A name that may be
    /// the tail of a password is not given.
    pub fn unknown_option(&self) -> Option<&str> {
        self.0.unknown_option.as_deref()
    }

    /// For a handle that cannot host its server because the port is taken, the host and the port.
    pub fn address_in_use(&self) -> Option<(&str, u16)> {
        let (host, port) = self.0.address_in_use.as_ref()?;
        Some((host, *port))
    }

    /// Whether the deadline passed while the store owed an answer. The
    /// [`missing_keys`](Self::missing_keys) may then exist after all.
    pub fn is_unanswered(&self) -> bool {
        self.0.is_unanswered
    }

    /// Whether the failed call was a write that may have been applied, or may still be. It is
    /// applied at most once, so repeating it can apply it twice.
    pub fn outcome_unknown(&self) -> bool {
        self.0.outcome_unknown
    }
}

/// An error of the kind [`BadUrl`](ErrorKind::BadUrl).
pub fn bad_url(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::BadUrl, message)
}

/// How many missing keys the text spells out.
const KEYS_SHOWN: usize = 10;

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&escaped(&self.message))?;
        for (index, key) in self.missing_keys.iter().take(KEYS_SHOWN).enumerate() {
            let lead = if index == 0 { " waiting for" } else { "," };
            write!(f, "{lead} {key:?}")?;
        }
        if self.missing_keys.len() > KEYS_SHOWN {
            write!(f, " and {} more", self.missing_keys.len() - KEYS_SHOWN)?;
        }
        let store = (self.store.as_ref()).map(|store| format!(" (store {})", escaped(store)));
        let store = store.unwrap_or_default();
        match &self.source {
            Some(source) => {
                let causes = chain_of_causes(&**source);
                write!(f, ": {}", escaped(causes.trim_end_matches(&store)))?;
            }
            None if self.is_unanswered => f.write_str(": the store does not answer")?,
            None => {}
        }
        if self.outcome_unknown {
            f.write_str("; the write may or may not have been applied")?;
        }
        f.write_str(&store)
    }
}

/// Some errors spell out their cause and others do not, so one that is already there is left out.
fn chain_of_causes(first: &(dyn std::error::Error + 'static)) -> String {
    let mut chain = first.to_string();
    // Bounded, in case an error is its own cause.
    for cause in std::iter::successors(first.source(), |cause| cause.source()).take(32) {
        let text = cause.to_string();
        if !chain.contains(&text) && !chain.contains(&escaped(&text)) {
            chain = format!("{chain}: {text}");
        }
    }
    chain
}

impl std::error::Error for Details {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

// `unwrap` and `fn main() -> Result` print this form, so it is the readable one.
impl fmt::Debug for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn a_timeout_names_time_keys_and_store() {
        let error = Error::timeout(Duration::from_millis(1500))
            .with_missing_keys(&["a", "b\n", "a"])
            .with_store("hash://");
        assert_eq!(
            error.to_string(),
            r#"timed out after 1.500s waiting for "a", "b\n" (store hash://)"#
        );
    }

    #[test]
    fn a_store_that_the_cause_names_too_is_named_once() {
        let cause = Error::new(ErrorKind::Io, "it is full").with_store("hash://");
        let error = Error::new(ErrorKind::Timeout, "gave up").with_source(cause);
        assert_eq!(
            error.with_store("hash://").to_string(),
            "gave up: it is full (store hash://)"
        );
    }

    #[test]
    fn a_long_key_list_is_cut_in_the_text_only() {
        let keys: Vec<_> = (0..25).map(|n| n.to_string()).collect();
        let error = Error::timeout(Duration::ZERO).with_missing_keys(&keys);
        assert!(error.to_string().ends_with(r#""9" and 15 more"#), "{error}");
        assert_eq!(error.missing_keys(), keys);
    }

    #[test]
    fn every_cause_is_shown_once() {
        #[derive(Debug, thiserror::Error)]
        #[error("{0}")]
        struct Terse(&'static str, #[source] Option<Box<Terse>>);

        let root = Terse("no route", None);
        let middle = Terse("cannot dial: no route", Some(root.into()));
        let inner = Error::new(ErrorKind::Io, "no store")
            .with_source(Terse("db error", Some(middle.into())));
        let error = Error::new(ErrorKind::Io, "cannot open").with_source(inner);
        assert_eq!(
            error.to_string(),
            "cannot open: no store: db error: cannot dial: no route"
        );
    }

    #[test]
    fn a_clone_keeps_its_source() {
        let cause = std::io::Error::other("disk on fire");
        let error = Error::new(ErrorKind::Io, "cannot write").with_source(cause);
        let clone = error.clone();
        drop(error);
        assert!(clone.source().unwrap().is::<std::io::Error>());
        assert_eq!(clone.to_string(), "cannot write: disk on fire");
    }
}
