//! The calls of a session. Each is kept, with its bytes, until it is answered or its caller has gone.

use std::collections::BTreeMap;
use std::io;

use store_core::{Bytes, Error, ErrorKind, Result};
use tokio::sync::oneshot;

use crate::client::calls::{Calls, WRITE_LEN};
use store_proto::c10d::SWITCH;
use store_proto::native::{self, Attach, Op, ReplyFrame, ReplyReader, RequestHeader};
use store_proto::{RefusalKind, Refused};

/// The id of requests that are the session's own, and no caller's.
const OWN: u64 = 0;
/// It keeps a header far below its limit.
const MOST_DONE: usize = 1024;
/// A connection that has only waits on it is pinged after so many quiet seconds, and then ever less often.
const FIRST_PING: u32 = 4;
const RAREST_PING: u32 = 30;

pub(super) struct NativeCall {
    pub(super) op: Op,
    pub(super) number: i64,
    pub(super) body: Bytes,
    pub(super) reply: oneshot::Sender<Result<ReplyFrame>>,
}

#[derive(Default)]
pub(super) struct SessionCalls {
    attach: Attach,
    by_id: BTreeMap<u64, NativeCall>,
    last_id: u64,
    /// Requests that the server has yet to be told we are done with.
    done: Vec<u64>,
    wire: Wire,
}

/// What lasts as long as one connection.
#[derive(Default)]
struct Wire {
    /// Until then no write leaves. A server cannot tell a write that it never got from one that it has
    /// forgotten, nor the late bytes of a session that has ended from a new one.
    is_attached: bool,
    /// The latest call that has left on it.
    sent_up_to: u64,
    /// A request of the session's own, which goes next.
    own_request: Option<Op>,
    /// A long body, which follows its head without being copied.
    long_body: Bytes,
    owed_replies: usize,
    reader: ReplyReader,
    quiet_seconds: u32,
    ping_after: u32,
}

impl SessionCalls {
    pub(super) fn new(attach: Attach) -> Self {
        Self {
            attach,
            ..Self::default()
        }
    }

    pub(super) fn push(&mut self, call: NativeCall) -> u64 {
        self.last_id += 1;
        self.by_id.insert(self.last_id, call);
        self.last_id
    }

    /// For a caller who has gone. It says whether there is something to tell the server.
    pub(super) fn abandon(&mut self, id: u64) -> bool {
        let Some(call) = self.by_id.get(&id) else {
            return false;
        };
        let is_parked = id <= self.wire.sent_up_to && call.op.may_park();
        // Any other stays until its reply, which shows that the connection is alive.
        if is_parked || id > self.wire.sent_up_to {
            self.by_id.remove(&id);
            self.done
                .extend((id <= self.attach.last_sent).then_some(id));
        }
        if is_parked {
            self.wire.own_request.get_or_insert(Op::None);
        }
        is_parked
    }

    /// Tells the server that it need not keep the session.
    pub(super) fn close(&mut self) {
        self.by_id.clear();
        self.wire.own_request = (self.wire.own_request != Some(Op::Attach)).then_some(Op::Close);
    }

    fn put_own_request(&mut self, op: Op, out: &mut Vec<u8>) {
        let mut header = header(OWN, op, &mut self.done);
        if op == Op::Attach {
            let first_write = self.by_id.iter().find(|(_, call)| call.op.writes());
            self.attach.first_unanswered = first_write.map_or(self.last_id + 1, |(id, _)| *id);
            self.attach.attempt += 1;
            header.attach = Some(self.attach.clone().into());
            self.attach.failed_attempts += 1;
            out.push(SWITCH);
        }
        self.wire.owed_replies += usize::from(matches!(op, Op::Attach | Op::Ping));
        native::head(&header, 0, out);
    }

    /// Says whether it was a caller's.
    fn deliver(&mut self, mut reply: ReplyFrame) -> io::Result<bool> {
        let (id, refused) = (reply.header.id, reply.header.refused.take());
        if id == OWN {
            if refused.is_none() {
                (self.wire.is_attached, self.attach.failed_attempts) = (true, 0);
            }
            self.wire.owed_replies = self.wire.owed_replies.saturating_sub(1);
            return refused.map_or(Ok(false), |refused| Err(io::Error::other(refused.cause)));
        }
        // A barrier of the last connection may end before it is sent again, and is then answered twice.
        let Some(call) = self.by_id.remove(&id) else {
            return Ok(false);
        };
        let was_owed = id <= self.wire.sent_up_to && !call.op.may_park();
        self.wire.owed_replies = self.wire.owed_replies.saturating_sub(was_owed.into());
        self.wire.ping_after = FIRST_PING;
        self.done.extend(call.op.writes().then_some(id));
        let _ = (call.reply).send(refused.map_or(Ok(reply), |refused| Err(error_for(*refused))));
        Ok(true)
    }
}

fn error_for(refused: Refused) -> Error {
    let kind = match refused.kind() {
        RefusalKind::Other | RefusalKind::Full => ErrorKind::Io,
        RefusalKind::NotAnInteger => ErrorKind::NotAnInteger,
        RefusalKind::TooLarge => ErrorKind::TooLarge,
        RefusalKind::Unsupported => ErrorKind::Unsupported,
        RefusalKind::Invalid => ErrorKind::InvalidArgument,
        RefusalKind::Forgotten => {
            return Error::new(ErrorKind::ConnectionLost, refused.cause).with_unknown_outcome();
        }
    };
    Error::new(kind, refused.cause)
}

fn header(id: u64, op: Op, done: &mut Vec<u64>) -> RequestHeader {
    RequestHeader {
        id,
        op: op.into(),
        done: done.split_off(done.len().saturating_sub(MOST_DONE)),
        ..RequestHeader::default()
    }
}

impl Calls for SessionCalls {
    fn connected(&mut self) {
        (self.wire.own_request, self.wire.ping_after) = (Some(Op::Attach), FIRST_PING);
    }

    fn disconnected(&mut self, _: io::Error) {
        self.wire = Wire::default();
        let gone = self.by_id.iter().filter(|(_, call)| call.reply.is_closed());
        for id in Vec::from_iter(gone.map(|(id, _)| *id)) {
            self.abandon(id);
        }
    }

    fn gather(&mut self) -> Bytes {
        if !self.wire.long_body.is_empty() {
            return std::mem::take(&mut self.wire.long_body);
        }
        let mut out = Vec::new();
        if let Some(op) = self.wire.own_request.take() {
            self.put_own_request(op, &mut out);
            if self.done.len() >= MOST_DONE || (op == Op::None && !self.done.is_empty()) {
                self.wire.own_request = Some(Op::None);
            }
        }
        for (&id, call) in self.by_id.range(self.wire.sent_up_to + 1..) {
            if out.len() >= WRITE_LEN || (call.op.writes() && !self.wire.is_attached) {
                break;
            }
            let header = RequestHeader {
                number: call.number,
                ..header(id, call.op, &mut self.done)
            };
            out.reserve(64 + call.body.len().min(WRITE_LEN));
            native::head(&header, call.body.len(), &mut out);
            (self.wire.sent_up_to, self.attach.last_sent) = (id, id.max(self.attach.last_sent));
            self.wire.owed_replies += usize::from(!call.op.may_park());
            if call.body.len() > WRITE_LEN {
                self.wire.long_body = call.body.clone();
                break;
            }
            out.extend_from_slice(&call.body);
        }
        out.into()
    }

    fn receive(&mut self, mut input: &[u8]) -> io::Result<bool> {
        self.wire.quiet_seconds = 0;
        let mut was_answered = false;
        while let Some(reply) = self
            .wire
            .reader
            .feed(&mut input)
            .map_err(io::Error::other)?
        {
            was_answered |= self.deliver(reply)?;
        }
        Ok(was_answered)
    }

    fn is_owed_reply(&self) -> bool {
        self.wire.owed_replies > 0
    }

    fn is_within_value(&self) -> bool {
        self.wire.reader.is_within_body()
    }

    fn has_queued(&self) -> bool {
        (self.by_id.last_key_value()).is_some_and(|(id, _)| *id > self.wire.sent_up_to)
    }

    fn fail_queued(&mut self, error: &Error) {
        for (id, call) in std::mem::take(&mut self.by_id) {
            let is_in_doubt = call.op.writes() && id <= self.attach.last_sent;
            let _ = call.reply.send(Err(match is_in_doubt {
                true => error.clone().with_unknown_outcome(),
                false => error.clone(),
            }));
        }
    }

    fn second_passed(&mut self) {
        let wire = &mut self.wire;
        wire.quiet_seconds = wire.quiet_seconds.saturating_add(1);
        if wire.owed_replies == 0 && !self.by_id.is_empty() && wire.quiet_seconds >= wire.ping_after
        {
            wire.ping_after = (2 * wire.ping_after).min(RAREST_PING);
            wire.own_request.get_or_insert(Op::Ping);
        } else if !self.done.is_empty() {
            wire.own_request.get_or_insert(Op::None);
        }
    }
}
