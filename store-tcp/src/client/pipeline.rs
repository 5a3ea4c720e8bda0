//! The connection that all calls share. Requests leave without waiting for earlier replies, which
//! come back in order.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::Backoff;
use store_core::{Error, ErrorKind, Result};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;

use super::batch::{Batch, Replies};
use super::handshake::name_hang_up;
use super::socket::Socket;
use super::{Target, runtime_gone};

/// Further callers wait their turn, so a stalled server does not make the handle grow.
const QUEUED_CALLS: usize = 1024;
/// Calls are gathered into one write until it is this long.
const WRITE_LEN: usize = 64 << 10;

struct Call {
    batch: Batch,
    reply: oneshot::Sender<Result<Replies>>,
}

pub(super) struct Pipeline {
    calls: mpsc::Sender<Call>,
    driver: AbortHandle,
}

impl Pipeline {
    pub(super) fn start(stream: Socket, target: Arc<Target>) -> Self {
        let (calls, queued) = mpsc::channel(QUEUED_CALLS);
        let driver = Driver {
            queued,
            to_resend: VecDeque::new(),
        };
        let driver = tokio::spawn(driver.run(stream, target)).abort_handle();
        Self { calls, driver }
    }

    pub(super) async fn stop(&self) {
        self.driver.abort();
        self.calls.closed().await;
    }

    /// If this is dropped, the batch is sent whole or not at all, and its replies are discarded.
    pub(super) async fn send(&self, batch: Batch) -> Result<Replies> {
        if batch.shapes.is_empty() {
            return Ok(Replies::default());
        }
        let writes = batch.writes;
        let (reply, replied) = oneshot::channel();
        let queued = self.calls.send(Call { batch, reply }).await;
        queued.map_err(|_| runtime_gone())?;
        replied.await.unwrap_or_else(|_| match writes {
            true => Err(runtime_gone().with_unknown_outcome()),
            false => Err(runtime_gone()),
        })
    }
}

struct Driver {
    queued: mpsc::Receiver<Call>,
    to_resend: VecDeque<Call>,
}

/// The calls that were sent and not yet answered, oldest first.
type InFlight = Mutex<VecDeque<Call>>;

impl Driver {
    async fn run(mut self, mut stream: Socket, target: Arc<Target>) {
        let new_pauses = || Backoff::new(Duration::from_millis(1), Duration::from_millis(200));
        let mut pauses = new_pauses();
        loop {
            let in_flight = InFlight::default();
            let mut was_answered = false;
            let (reader, writer) = tokio::io::split(&mut stream);
            let ended = tokio::select! {
                biased;
                ended = read_replies(reader, &in_flight, &mut was_answered) => ended,
                ended = self.write_requests(writer, &in_flight) => ended,
            };
            drop(stream);
            let Err(cause) = ended else { return };
            self.sort_out(in_flight.into_inner(), name_hang_up(cause));

            // A server that accepts and then hangs up every time must not make this spin.
            if was_answered {
                pauses = new_pauses();
            } else {
                pauses.pause().await;
            }
            stream = loop {
                match target.reconnect().await {
                    Ok(stream) => break stream,
                    Err(error) => self.fail_all(&error),
                }
                let Some(call) = self.queued.recv().await else {
                    return;
                };
                self.to_resend.push_back(call);
            };
        }
    }

    fn next_call(&mut self) -> Option<Call> {
        (self.to_resend.pop_front()).or_else(|| self.queued.try_recv().ok())
    }

    async fn write_requests(
        &mut self,
        mut writer: WriteHalf<&mut Socket>,
        in_flight: &InFlight,
    ) -> io::Result<()> {
        loop {
            let mut bytes = Vec::new();
            while bytes.len() < WRITE_LEN
                && let Some(mut call) = self.next_call()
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
                in_flight.lock().push_back(call);
            }
            if !bytes.is_empty() {
                writer.write_all(&bytes).await?;
                writer.flush().await?;
                continue;
            }
            match self.queued.recv().await {
                Some(call) => self.to_resend.push_back(call),
                None => return Ok(()),
            }
        }
    }

    /// Keeps the unanswered reads for the next connection. Nobody can tell what became of a write.
    fn sort_out(&mut self, unanswered: VecDeque<Call>, cause: io::Error) {
        tracing::debug!("the connection to the store was lost: {cause}");
        let unknown = Error::new(ErrorKind::ConnectionLost, "the connection was lost")
            .with_source(cause)
            .with_unknown_outcome();
        for call in unanswered.into_iter().rev() {
            if call.batch.writes {
                let _ = call.reply.send(Err(unknown.clone()));
            } else {
                self.to_resend.push_front(call);
            }
        }
    }

    fn fail_all(&mut self, error: &Error) {
        while let Some(call) = self.next_call() {
            let _ = call.reply.send(Err(error.clone()));
        }
    }
}

/// It reads while idle too, so a lost connection is replaced before a write is risked on it.
async fn read_replies(
    reader: ReadHalf<&mut Socket>,
    in_flight: &InFlight,
    was_answered: &mut bool,
) -> io::Result<()> {
    let mut reader = BufReader::new(reader);
    let mut shapes = Vec::new();
    while !reader.fill_buf().await?.is_empty() {
        match in_flight.lock().front() {
            Some(call) => shapes.clone_from(&call.batch.shapes),
            None => return Err(io::Error::other("the server sent a reply to no request")),
        }
        let replies = Replies::read(&mut reader, &shapes).await?;
        *was_answered = true;
        if let Some(call) = in_flight.lock().pop_front() {
            let _ = call.reply.send(Ok(replies));
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}
