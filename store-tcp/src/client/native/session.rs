//! One request and its reply, over whichever connections that takes.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use store_core::{Bytes, Error, ErrorKind, Result};
use store_proto::SIZE_LEN;

use super::calls::{NativeCall, SessionCalls};
use crate::client::dial::Target;
use crate::client::link::Link;
use crate::client::socket::Socket;
use store_proto::names::KEY_PREFIX;
use store_proto::names::behind_slash;
use store_proto::native::{Attach, Label, Op, ReplyFrame};

/// The server may see a connection end this much sooner than the client does.
const TIME_TO_NOTICE: Duration = Duration::from_secs(10);

/// A string in a request's body.
#[derive(Clone, Copy)]
pub(super) enum Field<'a> {
    /// A key of the caller's.
    Key(&'a str),
    Raw(&'a [u8]),
}

impl<'a> Field<'a> {
    fn parts(self) -> (&'a [u8], Cow<'a, [u8]>) {
        match self {
            Self::Key(key) => (KEY_PREFIX.as_bytes(), behind_slash(key)),
            Self::Raw(bytes) => (&[], bytes.into()),
        }
    }

    pub(super) fn encoded_len(self) -> usize {
        let (start, rest) = self.parts();
        SIZE_LEN + start.len() + rest.len()
    }
}

pub(in crate::client) struct Session {
    pub(super) target: Arc<Target>,
    link: Link<SessionCalls>,
}

pub(super) fn misshapen() -> Error {
    Error::new(ErrorKind::Io, "the server's reply does not fit the request")
}

fn session_key() -> u64 {
    // The key orders the arrivals at a barrier, so a simulation's seed must decide it.
    #[cfg(test)]
    return fastrand::u64(..);
    #[cfg(not(test))]
    store_core::backend::unique_number()
}

/// Takes a call back if its future is dropped.
struct CallGuard<'a>(&'a Link<SessionCalls>, u64);

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.change(|calls| calls.abandon(self.1));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close();
    }
}

impl Session {
    pub(in crate::client) fn start(socket: Socket, target: Arc<Target>, rank: Option<u32>) -> Self {
        let lifetime = target.reconnection.window().saturating_add(TIME_TO_NOTICE);
        let attach = Attach {
            session: session_key(),
            lifetime_ms: lifetime.as_millis().try_into().unwrap_or(u64::MAX),
            label: Some(Label {
                host: gethostname::gethostname().to_string_lossy().into(),
                pid: std::process::id(),
                rank,
            }),
            ..Attach::default()
        };
        let link = Link::start(SessionCalls::new(attach), socket, Arc::clone(&target));
        Self { target, link }
    }

    pub(super) fn close(&self) {
        self.link.change(|calls| {
            calls.close();
            false
        });
        self.link.stop();
    }

    /// Gives `each` every page of the names with `prefix`.
    pub(super) async fn on_pages(
        &self,
        op: Op,
        prefix: &str,
        mut each: impl FnMut(ReplyFrame),
    ) -> Result<()> {
        let mut first = Some(Bytes::from([KEY_PREFIX, prefix].concat()));
        while let Some(from) = first {
            let mut page = self
                .call(op, 0, [Field::Key(prefix), Field::Raw(&from)])
                .await?;
            first = page
                .header
                .has_more
                .then(|| page.values.pop().flatten().ok_or_else(misshapen))
                .transpose()?;
            each(page);
        }
        Ok(())
    }

    /// If this is dropped, the request is carried out once or not at all, and a wait ends at the server.
    pub(super) fn call<'a, Fields>(
        &self,
        op: Op,
        number: i64,
        fields: Fields,
    ) -> impl Future<Output = Result<ReplyFrame>> + Send + use<'_, Fields>
    where
        Fields: IntoIterator<Item = Field<'a>> + Clone,
    {
        let mut body = Vec::with_capacity(fields.clone().into_iter().map(Field::encoded_len).sum());
        for (start, rest) in fields.into_iter().map(Field::parts) {
            body.extend(((start.len() + rest.len()) as u64).to_le_bytes());
            body.extend_from_slice(start);
            body.extend_from_slice(&rest);
        }
        self.send(op, number, body)
    }

    async fn send(&self, op: Op, number: i64, body: Vec<u8>) -> Result<ReplyFrame> {
        let (body, mut id) = (body.into(), 0);
        let submitted = self.link.submit(|calls, reply| {
            id = calls.push(NativeCall {
                op,
                number,
                body,
                reply,
            })
        })?;
        let pending = CallGuard(&self.link, id);
        let outcome = self.link.outcome(submitted, op.writes()).await;
        std::mem::forget(pending);
        outcome
    }
}
