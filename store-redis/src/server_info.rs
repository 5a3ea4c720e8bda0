//! What `INFO` says of a server, to a user who may ask.

/// The default is for a server that does not say.
#[derive(Default)]
pub(crate) struct ServerInfo {
    /// It is new each time that the process starts.
    pub(crate) run_id: String,
    /// Whether the process has been a master all its life, so that its data is what it loaded.
    pub(crate) was_never_replica: bool,
    /// How many connections it has refused for `maxclients`.
    pub(crate) rejected_connections: Option<u64>,
}

impl ServerInfo {
    pub(crate) fn parse(text: &str) -> Self {
        // Redis 6 lacks the first. Later versions set the second on a restart too.
        let was_never_replica = match field(text, "total_net_repl_input_bytes") {
            Some(bytes) => bytes == "0",
            None => field(text, "second_repl_offset") == Some("-1"),
        };
        Self {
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
