//! One client's bytes, in whichever protocol it speaks.

use std::io;
use std::net::SocketAddr;
use std::task::{Poll, Waker};
use std::time::Duration;

use bytes::Bytes;

use super::dropped::Dropped;
use super::exchange::Exchange;
use super::native::FrameReader;
use super::output::{Output, Unsent};
use super::peers::BufferUsage;
use super::service::Service;
use super::{c10d, native};
use crate::PeerId;
use crate::c10d::{DecodeError, Decoder};

/// A fatal `protocol_version` alert, from which PyTorch's TLS client learns that the server is plain.
const TLS_ALERT: &[u8] = &[0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x46];

/// Turns a client's bytes into commands for the [`Service`], and the replies into bytes.
///
/// Each method that fails gives the reason why the connection must end. Then call [`end`](Self::end), send
/// what is left, and call [`close`](Self::close).
#[derive(Debug)]
pub struct Connection {
    peer: PeerId,
    protocol: Protocol,
    /// The start of a request that is still arriving, and any requests that were deferred.
    unanswered: Vec<u8>,
    has_deferred: bool,
    was_cut_off: bool,
    output: Output,
}

/// Every connection begins in PyTorch's protocol, and may switch to ours.
#[derive(Debug)]
enum Protocol {
    C10d(Decoder),
    Native(FrameReader),
}

impl Connection {
    /// A client that has just connected from `address`.
    pub fn new(service: &mut Service, address: SocketAddr) -> Self {
        Self {
            peer: service.connect(address),
            protocol: Protocol::C10d(Decoder::default()),
            unanswered: Vec::new(),
            has_deferred: false,
            was_cut_off: false,
            output: Output::default(),
        }
    }

    /// For a client whose first `requests` have been read already. It gets `output` before their replies.
    pub fn go_on_from(&mut self, requests: Vec<u8>, output: &[u8]) {
        (self.has_deferred, self.unanswered) = (!requests.is_empty(), requests);
        if !output.is_empty() {
            self.output.put(output);
        }
    }

    /// Whether the client has sent its first request.
    pub fn is_handshake_done(&self) -> bool {
        match &self.protocol {
            Protocol::C10d(decoder) => decoder.is_handshake_done(),
            Protocol::Native(_) => true,
        }
    }

    /// Takes the replies that could not be given at once. `waker` is woken when there are more, or other news.
    pub fn take_news(&mut self, service: &mut Service, waker: &Waker) -> Result<(), Dropped> {
        service.set_waker(self.peer, waker)?;
        match self.protocol {
            Protocol::C10d(_) => c10d::put_inbox(service, self.peer, &mut self.output)?,
            Protocol::Native(_) => native::put_inbox(service, self.peer, &mut self.output),
        }
        Ok(())
    }

    /// Answers the whole requests among those that were deferred and `bytes`, until the output is full or the
    /// client is held back. `status` gives the server's status, as JSON.
    pub fn receive(
        &mut self,
        service: &mut Service,
        bytes: &[u8],
        now: Duration,
        status: &dyn Fn(&mut Service) -> Bytes,
    ) -> Result<(), Dropped> {
        let mut kept = std::mem::take(&mut self.unanswered);
        if !kept.is_empty() {
            kept.extend_from_slice(bytes);
        }
        let mut rest = if kept.is_empty() { bytes } else { &kept };
        let mut exchange = Exchange {
            service,
            peer: self.peer,
            now,
            output: &mut self.output,
            status,
        };
        if let Protocol::C10d(decoder) = &mut self.protocol
            && c10d::answer_until_switch(decoder, &mut exchange, &mut rest)?
        {
            self.protocol = Protocol::Native(FrameReader::default());
        }
        if let Protocol::Native(reader) = &mut self.protocol {
            reader.answer(&mut exchange, &mut rest)?;
        }
        self.has_deferred = exchange.must_defer(rest.len());
        let is_all_kept = !kept.is_empty() && rest.len() == kept.len();
        self.unanswered = if is_all_kept { kept } else { rest.to_vec() };
        Ok(())
    }

    /// Whether requests were deferred. They come before any more are read.
    pub fn has_deferred(&self) -> bool {
        self.has_deferred
    }

    /// Whether those requests must still wait for calls in flight.
    pub fn is_held_back(&self, service: &mut Service) -> bool {
        service.holds_back(self.peer, self.unanswered.len())
    }

    /// Gives `write` the replies until it is pending or they have left. It says how many bytes it took.
    pub fn poll_flush(
        &mut self,
        write: impl FnMut(Unsent<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<()>> {
        self.output.poll_flush(write)
    }

    /// Whether so much is unsent that further requests must wait.
    pub fn is_output_full(&self) -> bool {
        self.output.is_full()
    }

    /// Counts this connection's buffers toward the limit on memory. Call it after each flush.
    pub fn report_usage(&self, service: &mut Service) -> Result<(), Dropped> {
        let reserved = match &self.protocol {
            Protocol::C10d(_) => 0,
            Protocol::Native(reader) => reader.reserved(),
        };
        let usage = BufferUsage {
            bytes: self.unanswered.len().max(reserved) + self.output.own_bytes(),
            is_full: self.output.is_full(),
            pins_made: self.output.pins_made(),
        };
        service.set_usage(self.peer, usage, self.output.pins())
    }

    /// The client has left, or is dropped for `reason`. Gives its address, and whether it is owed replies.
    pub fn end(
        &mut self,
        service: &mut Service,
        reason: Option<&Dropped>,
        now: Duration,
    ) -> (SocketAddr, bool) {
        self.unanswered = Vec::new();
        self.was_cut_off = !matches!(reason, None | Some(Dropped::Unneeded));
        if let Some(Dropped::Undecodable(DecodeError::Tls)) = reason {
            self.output.put(TLS_ALERT);
        }
        let is_past_replies = matches!(
            reason,
            Some(Dropped::Unneeded | Dropped::Broken(_) | Dropped::Evicted { .. })
        );
        let address = service.stop_serving(self.peer, now);
        (address, !is_past_replies && !self.output.is_empty())
    }

    /// The last call, when the socket is closed.
    pub fn close(&mut self, service: &mut Service, now: Duration) {
        service.disconnect(self.peer, self.was_cut_off, now);
    }
}
