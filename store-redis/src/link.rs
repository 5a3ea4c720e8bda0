//! A connection that knows when it is lost.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::aio::{MultiplexedConnection, SendError};
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, PushInfo, PushKind, RedisResult, Value};
use store_core::backend::Wakeups;
use tokio::sync::watch;

/// A connection that owes a reply for this long is taken for dead, as behind a NAT that forgot it.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

pub(crate) struct Link {
    /// Since when a reply has been awaited with none coming.
    silent_since: Mutex<Option<Instant>>,
    connection: MultiplexedConnection,
    is_lost: watch::Sender<bool>,
}

impl Link {
    /// A message on a subscribed channel wakes that name in `wakeups`.
    pub(crate) async fn connect(client: &redis::Client, wakeups: Wakeups) -> RedisResult<Self> {
        let is_lost = watch::Sender::new(false);
        let to_lose = is_lost.clone();
        let on_push = move |push: PushInfo| {
            match (push.kind, push.data.first()) {
                (PushKind::Message, Some(Value::BulkString(channel))) => wakeups.wake(channel),
                (PushKind::Disconnection, _) => drop(to_lose.send_replace(true)),
                _ => {}
            }
            Ok::<_, SendError>(())
        };
        // Calls have deadlines of their own.
        let config = AsyncConnectionConfig::new()
            .set_push_sender(on_push)
            .set_response_timeout(None)
            .set_connection_timeout(None);
        let connecting = client.get_multiplexed_async_connection_with_config(&config);
        Ok(Self {
            connection: connecting.await?,
            is_lost,
            silent_since: Mutex::default(),
        })
    }

    pub(crate) async fn lost(&self) {
        drop(self.is_lost.subscribe().wait_for(|is_lost| *is_lost).await);
    }

    /// Fails all that is pending.
    pub(crate) fn give_up(&self) {
        self.is_lost.send_replace(true);
    }

    /// The crate never answers a request that it takes just as its connection breaks.
    async fn unless_lost<T>(
        &self,
        request: impl Future<Output = RedisResult<T>>,
    ) -> RedisResult<T> {
        let silence = || {
            self.silent_since
                .lock()
                .get_or_insert_with(Instant::now)
                .elapsed()
        };
        let fell_silent = async {
            while let Some(left) = LONGEST_SILENCE.checked_sub(silence()) {
                tokio::time::sleep(left).await;
            }
        };
        let cause = tokio::select! {
            biased;
            reply = request => {
                self.silent_since.lock().take();
                return reply;
            }
            () = self.lost() => std::io::ErrorKind::ConnectionReset,
            () = fell_silent => std::io::ErrorKind::TimedOut,
        };
        self.give_up();
        Err(std::io::Error::from(cause).into())
    }

    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        (self.unless_lost(command.query_async(&mut self.connection.clone()))).await
    }

    /// The server's errors are among the replies.
    pub(crate) async fn pipeline(&self, pipeline: &redis::Pipeline) -> RedisResult<Vec<Value>> {
        let mut connection = self.connection.clone();
        (self.unless_lost(connection.send_packed_commands(pipeline, 0, pipeline.len()))).await
    }
}
