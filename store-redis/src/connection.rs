//! A connection that knows when it is lost.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::aio::{MultiplexedConnection, SendError};
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, PushInfo, PushKind, RedisResult, Value};
use store_core::backend::{Silent, Wakeups, watchdog};
use tokio_util::sync::CancellationToken;

use crate::server_info::ServerInfo;
use crate::verdict::SharedChecks;

/// A caller that waits for room in this buffer keeps its place while it is not polled, and so holds up others.
const UNSENT_REQUESTS: usize = 1 << 14;
/// A connection that owes a reply for this long is compared with a new one.
const PROBE_AFTER_SILENCE: Duration = Duration::from_secs(2);
/// After this long a connection is taken for dead, whatever a new one does.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);
/// How often a request that still waits marks the connection as silent again.
const MARK_INTERVAL: Duration = Duration::from_secs(1);
/// How long after the last sign of a slow network no connection is replaced early.
const SLOW_PERIOD: Duration = Duration::from_secs(60);
/// How often a connection that is in use asks for the server's replicas and eviction policy.
const NEWS_INTERVAL: Duration = Duration::from_secs(1);

/// When one of a handle's connections was last replaced early.
pub(crate) type LastReplaced = Arc<Mutex<Option<Instant>>>;

pub(crate) struct RedisConnection {
    /// What the server said of itself when the connection was made.
    pub(crate) server: ServerInfo,
    pub(crate) opened: Instant,
    pub(crate) checks: SharedChecks,
    /// When the sentinels or the other nodes last confirmed that its server is the master.
    pub(crate) confirmed_as_master: Mutex<Option<Instant>>,
    /// When the server was last asked for news, and the replicas that it had.
    news: Mutex<(Instant, Option<u16>)>,
    multiplexer: Arc<Multiplexer>,
}

struct Multiplexer {
    /// Since when a reply has been awaited with none coming.
    silent_since: Mutex<Option<Instant>>,
    inner: MultiplexedConnection,
    lost: CancellationToken,
}

impl RedisConnection {
    /// A message on a subscribed channel wakes that name in `wakeups`.
    pub(crate) async fn connect(
        client: redis::Client,
        config: AsyncConnectionConfig,
        wakeups: Wakeups,
        last_replaced: LastReplaced,
    ) -> RedisResult<Self> {
        let opened = Instant::now();
        let lost = CancellationToken::new();
        let to_lose = lost.clone();
        let on_push = move |push: PushInfo| {
            match (push.kind, push.data.first()) {
                (PushKind::Message, Some(Value::BulkString(channel))) => wakeups.wake(channel),
                (PushKind::Disconnection, _) => to_lose.cancel(),
                _ => {}
            }
            Ok::<_, SendError>(())
        };
        // Calls have deadlines of their own.
        let config = config
            .set_response_timeout(None)
            .set_connection_timeout(None);
        let listening = config
            .clone()
            .set_pipeline_buffer_size(UNSENT_REQUESTS)
            .set_push_sender(on_push);
        let connecting = client.get_multiplexed_async_connection_with_config(&listening);
        let multiplexer = Arc::new(Multiplexer {
            inner: connecting.await?,
            lost,
            silent_since: Mutex::default(),
        });
        let watched = Arc::clone(&multiplexer);
        tokio::spawn(async move {
            tokio::select! {
                () = watched.lost.cancelled() => {}
                () = watched.until_dead(&client, &config, &last_replaced) => watched.lost.cancel(),
            }
        });
        Ok(Self {
            server: ServerInfo::default(),
            opened,
            checks: SharedChecks::default(),
            confirmed_as_master: Mutex::default(),
            news: Mutex::new((opened, None)),
            multiplexer,
        })
    }

    /// How many replicas the server has attached, if it says.
    pub(crate) fn replicas(&self) -> Option<u16> {
        self.news.lock().1.or(self.server.replicas)
    }

    /// Whether the caller should ask the server for news, and [`record`](Self::record) them.
    pub(crate) fn is_turn_to_ask(&self) -> bool {
        let asked = &mut self.news.lock().0;
        let is_due = self.server.replicas.is_some() && asked.elapsed() > NEWS_INTERVAL;
        if is_due {
            *asked = Instant::now();
        }
        is_due
    }

    pub(crate) fn record(&self, news: &ServerInfo) {
        let replicas = &mut self.news.lock().1;
        *replicas = news.replicas.or(*replicas);
    }

    pub(crate) async fn lost(&self) {
        self.multiplexer.lost.cancelled().await;
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.multiplexer.lost.is_cancelled()
    }

    /// Fails all requests that are pending.
    pub(crate) fn abort(&self) {
        self.multiplexer.lost.cancel();
    }

    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        self.multiplexer.query(command).await
    }

    pub(crate) async fn server_info(&self) -> RedisResult<ServerInfo> {
        self.info(&["server", "stats", "replication", "memory"])
            .await
    }

    pub(crate) async fn rejected_connections(&self) -> RedisResult<Option<u64>> {
        Ok(self.info(&["stats"]).await?.rejected_connections)
    }

    async fn info(&self, sections: &[&str]) -> RedisResult<ServerInfo> {
        let mut pipeline = redis::pipe();
        ServerInfo::ask(&mut pipeline, sections);
        let replies = self.pipeline(&pipeline).await?;
        let busy = replies.iter().find_map(|reply| match reply {
            Value::ServerError(error) if error.code() == "BUSY" => Some(error.clone()),
            _ => None,
        });
        busy.map_or_else(
            || Ok(ServerInfo::from_replies(replies)),
            |busy| Err(busy.into()),
        )
    }

    /// The server's errors are among the replies.
    pub(crate) async fn pipeline(&self, pipeline: &redis::Pipeline) -> RedisResult<Vec<Value>> {
        let mut connection = self.multiplexer.inner.clone();
        let sending = connection.send_packed_commands(pipeline, 0, pipeline.len());
        self.multiplexer.unless_lost(sending).await
    }
}

impl Drop for RedisConnection {
    fn drop(&mut self) {
        self.abort();
    }
}

impl Multiplexer {
    /// The `redis` crate never answers a request that it takes just as its connection breaks.
    async fn unless_lost<T>(
        &self,
        request: impl Future<Output = RedisResult<T>>,
    ) -> RedisResult<T> {
        // The reply to another request clears the mark.
        let awaiting = async {
            loop {
                self.silent_since.lock().get_or_insert_with(Instant::now);
                tokio::time::sleep(MARK_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            reply = request => {
                self.silent_since.lock().take();
                reply
            }
            () = self.lost.cancelled() => {
                let cause = "the connection broke or fell silent";
                Err(std::io::Error::new(std::io::ErrorKind::ConnectionReset, cause).into())
            }
            never = awaiting => never,
        }
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        (self.unless_lost(command.query_async(&mut self.inner.clone()))).await
    }

    /// Ends once the connection stays silent though a new one is answered, as behind a NAT that
    /// forgot it. A stalled server answers neither, and is waited for.
    ///
    /// A large value on a slow network looks the same. So a connection that replaces another gets
    /// the full time, for as long as replies keep being late.
    async fn until_dead(
        &self,
        client: &redis::Client,
        config: &AsyncConnectionConfig,
        last_replaced: &LastReplaced,
    ) {
        let silent_since =
            || (*self.silent_since.lock()).filter(|since| since.elapsed() >= PROBE_AFTER_SILENCE);
        // The caller that awaited the reply may have left, so that nobody would notice it.
        let ping = || async { drop(self.query::<()>(&redis::cmd("PING")).await) };
        let mut last_slow = *last_replaced.lock();
        let dial = || {
            last_slow =
                (last_slow.filter(|slow| slow.elapsed() < SLOW_PERIOD)).map(|_| Instant::now());
            let is_slow = last_slow.is_some();
            async move {
                let connecting = client.get_multiplexed_async_connection_with_config(config);
                if is_slow || connecting.await.is_err() {
                    // The old connection then gets the full time.
                    std::future::pending::<()>().await;
                }
                true
            }
        };
        let patience = LONGEST_SILENCE - PROBE_AFTER_SILENCE;
        if watchdog(patience, silent_since, ping, dial).await == Silent::Connection {
            *last_replaced.lock() = Some(Instant::now());
        }
    }
}
