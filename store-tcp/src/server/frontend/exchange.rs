use std::time::Duration;

use crate::server::output::Output;
use crate::server::service::{PeerId, Service};
use crate::server::shared::Shared;

/// What it takes to answer the requests of one read.
pub(super) struct Exchange<'a> {
    pub(super) shared: &'a Shared,
    pub(super) service: &'a mut Service,
    pub(super) peer: PeerId,
    pub(super) now: Duration,
    pub(super) output: &'a mut Output,
}
