//! What `INFO` says of a server, to a user who may ask.

use redis::{Pipeline, Value};

/// The default is for a server that does not say.
#[derive(Default)]
pub(crate) struct ServerInfo {
    /// The server picks a new id each time that it starts.
    pub(crate) run_id: String,
    /// Whether the process has been a master all its life, so that its data is what it loaded.
    pub(crate) was_never_replica: bool,
    /// How many connections the server has refused for `maxclients`.
    pub(crate) rejected_connections: Option<u64>,
    /// How many replicas are attached, and past their first copy of the data.
    pub(crate) replicas: Option<u16>,
    /// The server's `maxmemory-policy`, if that and `maxmemory` let it evict.
    pub(crate) eviction_policy: Option<String>,
}

impl ServerInfo {
    /// Adds the requests for these sections. Redis 6 takes one at a time.
    pub(crate) fn ask(pipeline: &mut Pipeline, sections: &[&str]) {
        for section in sections {
            pipeline.cmd("INFO").arg(section);
        }
    }

    /// Replies that are errors say nothing, as where the command is forbidden or removed.
    pub(crate) fn from_replies(replies: impl IntoIterator<Item = Value>) -> Self {
        let texts = replies
            .into_iter()
            .flat_map(redis::from_redis_value::<String>);
        Self::parse(&texts.collect::<String>())
    }

    fn parse(text: &str) -> Self {
        // Redis 6 lacks the first. Later versions set the second on a restart too.
        let was_never_replica = match field(text, "total_net_repl_input_bytes") {
            Some(bytes) => bytes == "0",
            None => field(text, "second_repl_offset") == Some("-1"),
        };
        let is_online = |line: &&str| line.starts_with("slave") && line.contains("state=online");
        let online = text.lines().filter(is_online).count();
        let evicts =
            |policy: &&str| *policy != "noeviction" && field(text, "maxmemory") != Some("0");
        Self {
            replicas: field(text, "connected_slaves").and(online.try_into().ok()),
            eviction_policy: field(text, "maxmemory_policy")
                .filter(evicts)
                .map(str::to_owned),
            run_id: field(text, "run_id").unwrap_or_default().to_owned(),
            was_never_replica,
            rejected_connections: field(text, "rejected_connections")
                .and_then(|count| count.parse().ok()),
        }
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    (text.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
