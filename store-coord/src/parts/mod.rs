//! What the recipes are made of.

mod election;
mod liveness;
mod log;
mod observer;
mod record;

pub(crate) use election::{Election, compute_once};
pub(crate) use liveness::{Heartbeat, Liveness, check_ttl};
pub(crate) use log::Log;
pub(crate) use observer::{Look, Observer, look_interval};
pub(crate) use record::Record;
