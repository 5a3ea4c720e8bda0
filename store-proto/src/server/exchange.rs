use std::time::Duration;

use bytes::Bytes;

use super::output::Output;
use super::service::Service;
use crate::PeerId;

/// What it takes to answer the requests of one read.
pub(super) struct Exchange<'a> {
    pub(super) service: &'a mut Service,
    pub(super) peer: PeerId,
    pub(super) now: Duration,
    pub(super) output: &'a mut Output,
    /// Gives the server's status, as JSON.
    pub(super) status: &'a dyn Fn(&mut Service) -> Bytes,
}

impl Exchange<'_> {
    /// Whether the connection's further requests, which take `unanswered` bytes, must wait.
    #[inline]
    pub(super) fn must_defer(&mut self, unanswered: usize) -> bool {
        self.output.is_full() || self.service.holds_back(self.peer, unanswered)
    }
}
