/// A connection to the server. The number is used again once the connection has ended.
pub type PeerId = usize;
/// A session of the native protocol, by the number that its client chose.
pub type SessionKey = u64;

/// The commands of one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SessionId {
    /// In PyTorch's protocol, a session ends with its connection.
    Connection(PeerId),
    /// In the native protocol, a session outlives its connection.
    Native(SessionKey),
}

impl SessionId {
    /// The caller of one request of this session.
    pub fn caller(self, request: u64) -> Caller {
        Caller {
            session: self,
            request,
        }
    }
}

/// Who gave a command. The callers of one session sort together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Caller {
    /// The client.
    pub session: SessionId,
    /// It differs among the session's unanswered commands.
    pub request: u64,
}
