//! Turns a connection's bytes into commands, and replies into bytes.

mod c10d;
mod exchange;
mod native;
#[cfg(any(test, fuzzing))]
pub mod properties;

use super::drops::Dropped;
use super::output::Output;
use super::service::{PeerId, Service};
use super::shared::Shared;
use crate::protocol::c10d::Decoder;
use exchange::Exchange;
use native::Native;

/// The protocol that a connection speaks now.
pub(super) enum Frontend {
    C10d(Decoder),
    Native(Native),
}

impl Default for Frontend {
    fn default() -> Self {
        Self::C10d(Decoder::default())
    }
}

impl Frontend {
    pub(super) fn is_handshake_done(&self) -> bool {
        match self {
            Self::C10d(decoder) => decoder.is_handshake_done(),
            Self::Native(_) => true,
        }
    }

    /// The memory that is promised to a request that is still arriving.
    pub(super) fn reserved(&self) -> usize {
        match self {
            Self::C10d(_) => 0,
            Self::Native(native) => native.reserved,
        }
    }

    /// Tells the client which of its waits have ended, and what the upstream has answered.
    pub(super) fn report_released(
        &self,
        service: &mut Service,
        peer: PeerId,
        output: &mut Output,
    ) -> Result<(), Dropped> {
        match self {
            Self::C10d(_) => c10d::report_forwarded(service, peer, output)
                .map(|()| c10d::report_released(service, peer, output)),
            Self::Native(_) => {
                native::report_released(service, peer, output);
                Ok(())
            }
        }
    }

    /// Answers whole requests until the output is full, and gives the bytes that they took.
    pub(super) fn answer(
        &mut self,
        shared: &Shared,
        peer: PeerId,
        input: &[u8],
        output: &mut Output,
    ) -> Result<usize, Dropped> {
        let mut exchange = Exchange {
            service: &mut shared.service.lock(),
            now: shared.now(),
            shared,
            peer,
            output,
        };
        let mut rest = input;
        if let Self::C10d(decoder) = self
            && c10d::answer_until_switch(decoder, &mut exchange, &mut rest)?
        {
            *self = Self::Native(Native::default());
        }
        if let Self::Native(native) = self {
            native.answer(&mut exchange, &mut rest)?;
        }
        Ok(input.len() - rest.len())
    }
}
