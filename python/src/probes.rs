//! The agent's end of its workers' probes. The worker's end is `_rankstore_probe/calls.py`.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{SinkExt, StreamExt};
use parking_lot::Mutex;
use pyo3::prelude::*;
use rankstore::Bytes;
use store_job::{Place, ProcessState, Workers};
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::inspect;

/// A recorder's dump has about 500 bytes for each call that it keeps.
const LONGEST_ANSWER: usize = 256 << 20;

/// One thread of one probe.
struct Link {
    frames: Framed<UnixStream, LengthDelimitedCodec>,
    /// Whether the answer to a question that was given up has yet to come.
    is_behind: bool,
}

impl Link {
    /// Cancel safety: the next call skips the answer.
    async fn ask(&mut self, question: Bytes) -> Option<Bytes> {
        if self.is_behind {
            SinkExt::<Bytes>::flush(&mut self.frames).await.ok()?;
            self.frames.next().await?.ok()?;
        }
        self.is_behind = true;
        self.frames.send(question).await.ok()?;
        let answer = self.frames.next().await?.ok()?;
        self.is_behind = false;
        Some(answer.freeze())
    }
}

/// Connections wait in the socket's queue until they are needed.
struct Listener {
    socket: UnixListener,
    links: Mutex<HashMap<i32, Arc<tokio::sync::Mutex<Link>>>>,
}

impl Listener {
    fn bind(name: String) -> io::Result<Self> {
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            links: Mutex::default(),
        })
    }

    /// Any process of the machine can connect, so only those of the `workers` are kept.
    fn accept(&self, workers: &BTreeMap<u32, i32>) -> io::Result<()> {
        loop {
            let (stream, _) = self.socket.accept()?;
            stream.set_nonblocking(true)?;
            let stream = UnixStream::from_std(stream)?;
            if let Some(pid) = stream
                .peer_cred()?
                .pid()
                .filter(|pid| workers.values().any(|known| known == pid))
            {
                let frames = LengthDelimitedCodec::builder()
                    .max_frame_length(LONGEST_ANSWER)
                    .new_framed(stream);
                self.links.lock().entry(pid).or_insert(Arc::new(
                    Link {
                        frames,
                        is_behind: false,
                    }
                    .into(),
                ));
            }
        }
    }

    fn link(
        &self,
        rank: u32,
        workers: &BTreeMap<u32, i32>,
    ) -> Option<Arc<tokio::sync::Mutex<Link>>> {
        let find = || self.links.lock().get(workers.get(&rank)?).cloned();
        find().or_else(|| {
            // This ends with an error when the queue is empty.
            let _ = self.accept(workers);
            find()
        })
    }
}

/// Where the probes of one attempt's workers connect.
#[pyclass(frozen, module = "rankstore._native")]
pub(crate) struct Probes {
    python: Listener,
    native: Listener,
}

#[pymethods]
impl Probes {
    #[new]
    fn new(address: &str) -> io::Result<Self> {
        Ok(Self {
            python: Listener::bind(format!("{address}-calls"))?,
            native: Listener::bind(format!("{address}-recorder"))?,
        })
    }
}

pub(crate) struct LocalWorkers {
    pub(crate) probes: Option<Py<Probes>>,
    /// By rank.
    pub(crate) pids: BTreeMap<u32, i32>,
    /// Where they meet.
    pub(crate) port: u16,
}

impl LocalWorkers {
    async fn in_background<T: Send + 'static>(
        &self,
        rank: u32,
        read: impl FnOnce(i32) -> T + Send + 'static,
    ) -> Option<T> {
        let pid = *self.pids.get(&rank)?;
        tokio::task::spawn_blocking(move || read(pid)).await.ok()
    }
}

#[async_trait]
impl Workers for LocalWorkers {
    fn ranks(&self) -> Vec<u32> {
        self.pids.keys().copied().collect()
    }

    fn has_probe(&self, rank: u32) -> bool {
        (self.probes.as_ref())
            .is_some_and(|probes| probes.get().python.link(rank, &self.pids).is_some())
    }

    async fn ask(&self, rank: u32, question: String) -> Option<Bytes> {
        let link = self.probes.as_ref()?.get().python.link(rank, &self.pids)?;
        link.lock().await.ask(question.into()).await
    }

    async fn dump(&self, rank: u32, recorder: &str) -> Option<Bytes> {
        let link = self.probes.as_ref()?.get().native.link(rank, &self.pids)?;
        link.lock().await.ask(recorder.to_owned().into()).await
    }

    fn state(&self, rank: u32) -> ProcessState {
        self.pids
            .get(&rank)
            .map_or(ProcessState::Unknown, |pid| inspect::state_of_worker(*pid))
    }

    async fn written_at_rest(&self, rank: u32) -> Option<u64> {
        self.in_background(rank, inspect::written_at_rest).await?
    }

    async fn inspect(&self, rank: u32) -> Place {
        let place = self.in_background(rank, inspect::place).await;
        place.unwrap_or_else(|| Place {
            state: self.state(rank),
            missing: Some("py-spy has failed".into()),
            ..Place::default()
        })
    }

    async fn inspect_loader_worker(&self, pid: i32) -> Option<Place> {
        tokio::task::spawn_blocking(move || inspect::busy_loader_worker(pid))
            .await
            .ok()?
    }

    async fn has_connected(&self, rank: u32) -> Option<bool> {
        let port = self.port;
        self.in_background(rank, move |pid| inspect::has_connected(pid, port))
            .await?
    }
}
