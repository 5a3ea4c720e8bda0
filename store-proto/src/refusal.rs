use prost::{Enumeration, Message};

/// The classes of refusal, with their numbers in the native protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum RefusalKind {
    /// Any other failure, such as that of an upstream.
    Other = 0,
    /// The value is no counter.
    NotAnInteger = 1,
    /// A string or a list is past a limit.
    TooLarge = 2,
    /// The server has no memory for it.
    Full = 3,
    /// The server does not have the operation.
    Unsupported = 4,
    /// The request is malformed.
    Invalid = 5,
    /// A write that was sent again, and whose receipt the server may have had and lost.
    Forgotten = 6,
}

/// Why a command was not carried out.
#[derive(Clone, PartialEq, Message)]
pub struct Refused {
    /// A [`RefusalKind`].
    #[prost(enumeration = "RefusalKind", tag = "1")]
    pub kind: i32,
    /// The reason, for people.
    #[prost(string, tag = "2")]
    pub cause: String,
}

impl Refused {
    /// A refusal of this kind.
    pub fn new(kind: RefusalKind, cause: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            cause: cause.into(),
        }
    }

    pub(crate) fn unless_within(
        what: &str,
        size: u64,
        unit: &str,
        limit: usize,
    ) -> Result<(), Self> {
        match size > limit as u64 {
            true => Err(Self::new(
                RefusalKind::TooLarge,
                format!("{what} of {size} {unit} is past the limit of {limit} {unit}"),
            )),
            false => Ok(()),
        }
    }

    /// For lack of memory. `what` is what does not fit.
    pub(crate) fn full(what: impl std::fmt::Display) -> Self {
        let cause = format!(
            "the store is full: the server's --max-memory, or the tenant's quota, has no room for {what}"
        );
        Self::new(RefusalKind::Full, cause)
    }
}
