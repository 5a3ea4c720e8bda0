//! The headers of frames, as protocol buffers. Readers skip the fields that they do not know.

#![allow(missing_docs)] // `docs/protocol.md` describes them.

use prost::{Enumeration, Message};

use crate::refusal::Refused;

/// The `number` of a wait on a queue. An upstream store cannot wait for a key and an item alike.
pub const FOR_AN_ITEM: i64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Op {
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
    /// A `Get` whose reply ends once it has `number` bytes.
    GetPage = 27,
}

impl Op {
    /// For the hello.
    pub(crate) const ALL: u64 = (2 << Self::GetPage as u8) - 1;

    /// Whether doing it twice could differ from doing it once, so that it needs a receipt.
    pub fn writes(self) -> bool {
        use Op::*;
        matches!(
            self,
            Set | Append | CompareSet | Add | Delete | DeletePrefix | Push | Pop | Barrier
        )
    }

    /// Whether its reply may wait for others.
    pub fn may_park(self) -> bool {
        matches!(self, Self::Wait | Self::Barrier | Self::WatchLeases)
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct RequestHeader {
    /// It grows within a session, and stays the same when the request is sent again.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// An [`Op`], or one that this server does not know.
    #[prost(int32, tag = "2")]
    pub op: i32,
    /// Earlier requests that the client is done with. Their receipts go, and their waits end.
    #[prost(uint64, repeated, tag = "3")]
    pub done: Vec<u64>,
    #[prost(sint64, tag = "4")]
    pub number: i64,
    #[prost(message, optional, boxed, tag = "5")]
    pub attach: Option<Box<Attach>>,
}

/// Begins a session, or moves it to this connection.
#[derive(Clone, PartialEq, Message)]
pub struct Attach {
    /// Chosen at random by the client.
    #[prost(fixed64, tag = "1")]
    pub session: u64,
    /// It grows with each connection, so that a delayed one cannot take the session back.
    #[prost(uint64, tag = "2")]
    pub attempt: u64,
    /// For how long the session should outlive a connection.
    #[prost(uint64, tag = "3")]
    pub lifetime_ms: u64,
    /// The client is done with every write before this one.
    #[prost(uint64, tag = "4")]
    pub first_unanswered: u64,
    /// The latest request that an earlier connection may have carried.
    #[prost(uint64, tag = "5")]
    pub last_sent: u64,
    #[prost(message, optional, tag = "6")]
    pub label: Option<Label>,
    /// How many attempts just before this one got no answer, and so carried no write.
    #[prost(uint64, tag = "7")]
    pub failed_attempts: u64,
}

/// What a client says of itself, for people to read.
#[derive(Clone, PartialEq, Message)]
pub struct Label {
    #[prost(string, tag = "1")]
    pub host: String,
    #[prost(uint32, tag = "2")]
    pub pid: u32,
    #[prost(uint32, optional, tag = "3")]
    pub rank: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReplyHeader {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(sint64, tag = "2")]
    pub number: i64,
    #[prost(bool, tag = "3")]
    pub has_more: bool,
    #[prost(message, optional, boxed, tag = "4")]
    pub refused: Option<Box<Refused>>,
}
