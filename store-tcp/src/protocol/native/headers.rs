//! The headers of frames, as protocol buffers. Readers skip the fields that they do not know.

use prost::{Enumeration, Message};
use store_core::{Error, ErrorKind};

/// The `number` of a wait on a queue. An upstream store cannot wait for a key and an item alike.
pub(crate) const FOR_AN_ITEM: i64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub(crate) enum Op {
    /// The frame has only `done`, and gets no reply.
    None = 0,
    Attach = 1,
    Close = 2,
    Ping = 3,
    Status = 4,
    Get = 5,
    Check = 6,
    Presence = 7,
    Wait = 8,
    Set = 9,
    Append = 10,
    CompareSet = 11,
    Add = 12,
    Delete = 13,
    Count = 14,
    List = 15,
    CountPrefix = 16,
    DeletePrefix = 17,
    Push = 18,
    Pop = 19,
    QueueLen = 20,
    Barrier = 21,
    AcquireLease = 22,
    RenewLease = 23,
    ReleaseLease = 24,
    ListLeases = 25,
    WatchLeases = 26,
}

impl Op {
    /// For the hello.
    pub(crate) const ALL: u64 = (2 << Self::WatchLeases as u8) - 1;

    /// Whether doing it twice could differ from doing it once, so that it needs a receipt.
    pub(crate) fn writes(self) -> bool {
        use Op::*;
        matches!(
            self,
            Set | Append | CompareSet | Add | Delete | DeletePrefix | Push | Pop | Barrier
        )
    }

    /// Whether its reply may wait for others.
    pub(crate) fn may_park(self) -> bool {
        matches!(self, Self::Wait | Self::Barrier | Self::WatchLeases)
    }
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RequestHeader {
    /// It grows within a session, and stays the same when the request is sent again.
    #[prost(uint64, tag = "1")]
    pub(crate) id: u64,
    /// An [`Op`], or one that a later release added.
    #[prost(int32, tag = "2")]
    pub(crate) op: i32,
    /// Earlier requests that the client is done with. Their receipts go, and their waits end.
    #[prost(uint64, repeated, tag = "3")]
    pub(crate) done: Vec<u64>,
    #[prost(sint64, tag = "4")]
    pub(crate) number: i64,
    #[prost(message, optional, boxed, tag = "5")]
    pub(crate) attach: Option<Box<Attach>>,
}

/// Begins a session, or moves it to this connection.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Attach {
    /// Chosen at random by the client.
    #[prost(fixed64, tag = "1")]
    pub(crate) session: u64,
    /// It grows with each connection, so that a delayed one cannot take the session back.
    #[prost(uint64, tag = "2")]
    pub(crate) attempt: u64,
    /// For how long the session should outlive a connection.
    #[prost(uint64, tag = "3")]
    pub(crate) lifetime_ms: u64,
    /// The client is done with every write before this one.
    #[prost(uint64, tag = "4")]
    pub(crate) first_unanswered: u64,
    /// The latest request that an earlier connection may have carried.
    #[prost(uint64, tag = "5")]
    pub(crate) last_sent: u64,
    #[prost(message, optional, tag = "6")]
    pub(crate) label: Option<Label>,
    /// How many attempts just before this one got no answer, and so carried no write.
    #[prost(uint64, tag = "7")]
    pub(crate) failed_attempts: u64,
}

/// What a client says of itself, for people to read.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Label {
    #[prost(string, tag = "1")]
    pub(crate) host: String,
    #[prost(uint32, tag = "2")]
    pub(crate) pid: u32,
    #[prost(uint32, optional, tag = "3")]
    pub(crate) rank: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ReplyHeader {
    #[prost(uint64, tag = "1")]
    pub(crate) id: u64,
    #[prost(sint64, tag = "2")]
    pub(crate) number: i64,
    #[prost(bool, tag = "3")]
    pub(crate) has_more: bool,
    #[prost(message, optional, boxed, tag = "4")]
    pub(crate) refused: Option<Box<Refused>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub(crate) enum RefusalKind {
    Other = 0,
    NotAnInteger = 1,
    TooLarge = 2,
    Full = 3,
    Unsupported = 4,
    Invalid = 5,
    /// A write that was sent again, and whose receipt the server may have had and lost.
    Forgotten = 6,
}

/// Why a request was not carried out.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Refused {
    #[prost(enumeration = "RefusalKind", tag = "1")]
    pub(crate) kind: i32,
    #[prost(string, tag = "2")]
    pub(crate) cause: String,
}

impl Refused {
    pub(crate) fn new(kind: RefusalKind, cause: impl Into<String>) -> Self {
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

    pub(crate) fn into_error(self) -> Error {
        let kind = match self.kind() {
            RefusalKind::Other | RefusalKind::Full => ErrorKind::Io,
            RefusalKind::NotAnInteger => ErrorKind::NotAnInteger,
            RefusalKind::TooLarge => ErrorKind::TooLarge,
            RefusalKind::Unsupported => ErrorKind::Unsupported,
            RefusalKind::Invalid => ErrorKind::InvalidArgument,
            RefusalKind::Forgotten => {
                return Error::new(ErrorKind::ConnectionLost, self.cause).with_unknown_outcome();
            }
        };
        Error::new(kind, self.cause)
    }
}
