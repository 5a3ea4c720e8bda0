//! The calls on the shared connection. Replies come in the order of their requests.

use std::collections::VecDeque;
use std::io;

use store_core::{Bytes, Error, ErrorKind, Result};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::client::calls::{Calls, WRITE_LEN};
use store_proto::c10d::Batch;
use store_proto::c10d::{Replies, ReplyReader};

/// A read is given up when this many connections in a row were lost while it was next to be answered.
const MOST_HANG_UPS: u8 = 8;

pub(super) struct BatchCall {
    pub(super) batch: Batch,
    pub(super) reply: oneshot::Sender<Result<Replies>>,
    /// Its place among those that are not sent yet.
    pub(super) permit: Option<OwnedSemaphorePermit>,
    /// How many connections were lost while it was next to be answered.
    pub(super) hang_ups: u8,
}

#[derive(Default)]
pub(super) struct CallQueue {
    pub(super) queued: VecDeque<BatchCall>,
    /// Sent and not yet answered, oldest first.
    in_flight: VecDeque<BatchCall>,
    reader: ReplyReader,
}

impl Calls for CallQueue {
    /// Keeps the unanswered reads for the next connection. Nobody can tell what became of a write.
    fn disconnected(&mut self, cause: io::Error) {
        let partial = std::mem::take(&mut self.reader).into_partial();
        if let Some(mut next) = self.in_flight.pop_front() {
            next.hang_ups += 1;
            if next
                .batch
                .is_refused
                .is_some_and(|is_refused| is_refused(&partial))
            {
                let _ = next.reply.send(Ok(partial));
            } else if next.hang_ups == MOST_HANG_UPS {
                let message = format!(
                    "the server hung up on this read {MOST_HANG_UPS} times in a row; probably its \
                     --max-memory cannot hold the reply, and its log says so"
                );
                let _ = next
                    .reply
                    .send(Err(Error::new(ErrorKind::ConnectionLost, message)));
            } else {
                self.in_flight.push_front(next);
            }
        }
        let unknown = Error::new(ErrorKind::ConnectionLost, "the connection was lost")
            .with_source(cause)
            .with_unknown_outcome();
        for call in self.in_flight.drain(..).rev() {
            if call.batch.writes {
                let _ = call.reply.send(Err(unknown.clone()));
            } else {
                self.queued.push_front(call);
            }
        }
    }

    fn fail_queued(&mut self, error: &Error) {
        for call in self.queued.drain(..) {
            let _ = call.reply.send(Err(error.clone()));
        }
    }

    fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    fn is_owed_reply(&self) -> bool {
        !self.in_flight.is_empty()
    }

    fn is_within_value(&self) -> bool {
        self.reader.is_within_value()
    }

    fn receive(&mut self, mut input: &[u8]) -> io::Result<bool> {
        let unanswered = self.in_flight.len();
        while let Some(call) = self.in_flight.front()
            && let Some(replies) = self.reader.feed(&call.batch.shapes, &mut input)
            && let Some(call) = self.in_flight.pop_front()
        {
            let _ = call.reply.send(Ok(replies));
        }
        match input {
            [] => Ok(self.in_flight.len() < unanswered),
            _ => Err(io::Error::other("the server sent a reply to no request")),
        }
    }

    fn gather(&mut self) -> Bytes {
        let mut bytes = Vec::new();
        // A read that was hung up on goes alone, so that it gets no blame for another, and harms none.
        while bytes.len() < WRITE_LEN
            && self.in_flight.back().is_none_or(|call| call.hang_ups == 0)
            && let Some(mut call) = self.queued.pop_front()
        {
            if call.reply.is_closed() {
                continue;
            }
            if bytes.is_empty() && call.batch.writes {
                // A write is never sent again, so a large value need not be copied.
                bytes = std::mem::take(&mut call.batch.bytes);
            } else {
                bytes.extend_from_slice(&call.batch.bytes);
            }
            call.permit = None;
            self.in_flight.push_back(call);
        }
        bytes.into()
    }
}
