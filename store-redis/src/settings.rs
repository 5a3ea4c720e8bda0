//! What a URL asks for.

use std::time::Duration;

use redis::{ProtocolVersion, RedisConnectionInfo};
use store_core::backend::{Reconnection, TlsFiles, bad_url};
use store_core::{Endpoint, Result, StoreUrl};

use crate::layout::Layout;
use crate::redis_py;

const SHORTEST_TTL: Duration = Duration::from_secs(1);
/// This limit is well within what Redis can add to its clock, and what Lua's numbers hold exactly.
const LONGEST_TTL: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

pub(crate) struct Login {
    pub(crate) credentials: RedisConnectionInfo,
    /// The database is selected apart from the `redis` crate's handshake, which would lose the reason for a refusal.
    pub(crate) database: u32,
}

impl Login {
    pub(crate) fn new(user: Option<&str>, password: Option<&str>, database: u32) -> Self {
        let mut login = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP3)
            .set_skip_set_lib_name();
        if let Some(user) = user {
            login = login.set_username(user);
        }
        if let Some(password) = password {
            login = login.set_password(password);
        }
        Self {
            credentials: login,
            database,
        }
    }
}

pub(crate) enum Topology {
    Single,
    Sentinel { master: String, login: Login },
    Cluster,
}

pub(crate) struct Settings {
    pub(crate) topology: Topology,
    /// The server, the sentinels, or some nodes of the cluster.
    pub(crate) seeds: Vec<Endpoint>,
    /// Whether the one seed is the path of a Unix socket.
    pub(crate) is_unix: bool,
    pub(crate) login: Login,
    pub(crate) tls: Option<TlsFiles>,
    pub(crate) layout: Layout,
    pub(crate) ttl: Option<Duration>,
    /// How many replicas must have a write. `None` is for all that keep up.
    pub(crate) replicas: Option<u16>,
    pub(crate) reconnect: Duration,
}

impl Settings {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        let url = &redis_py::translate(url)?;
        let (topology, database) = topology(url)?;
        let is_sentinel = matches!(topology, Topology::Sentinel { .. });
        let is_unix = url.scheme() == "unix";
        let endpoints = match is_unix {
            true => vec![unix_socket(url)?],
            false => url.endpoints(Some(if is_sentinel { 26379 } else { 6379 }))?,
        };
        if endpoints.len() > 1 && matches!(topology, Topology::Single) {
            return Err(bad_url(format!(
                "{}:// takes one host; for several, write redis+cluster:// or redis+sentinel://",
                url.scheme()
            )));
        }
        let user = agreed("users", url.username(), url.option("username"))?;
        let password = agreed("passwords", url.password(), url.option("password"))?;
        if user.is_some() && password.is_none() {
            return Err(bad_url(
                "a user needs a password; write USER:PASSWORD@ or :PASSWORD@",
            ));
        }
        let ttl = url.duration_option("ttl")?.filter(|ttl| *ttl < LONGEST_TTL);
        if ttl.is_some_and(|ttl| ttl < SHORTEST_TTL) {
            return Err(bad_url(
                "ttl must be at least 1s; for no expiry leave it out",
            ));
        }
        let layout = Layout::new(
            url.option("namespace").unwrap_or("rankstore"),
            matches!(topology, Topology::Cluster),
            ttl.map(|_| url.prefix()),
        )?;
        let is_secure = url.scheme().starts_with("rediss") || url.scheme() == "valkeys";
        let tls = TlsFiles::from_url(url, is_secure)?;
        if is_unix && tls.is_some() {
            return Err(bad_url(
                "a Unix socket has no TLS; for that, write rediss://HOST",
            ));
        }
        Ok(Self {
            topology,
            seeds: endpoints,
            is_unix,
            login: Login::new(user, password, database),
            tls,
            layout,
            ttl,
            replicas: url.parsed_option("replicas")?,
            reconnect: Reconnection::from_url(url)?.window(),
        })
    }
}

fn unix_socket(url: &StoreUrl) -> Result<Endpoint> {
    match url.authority().is_empty() && !url.path().is_empty() {
        true => Ok(Endpoint::new(url.path(), 0)),
        false => Err(bad_url(
            "unix:// needs the absolute path of Redis's socket; write unix:///PATH",
        )),
    }
}

/// Reads a setting that a URL can give in two places.
fn agreed<T: PartialEq>(what: &str, first: Option<T>, second: Option<T>) -> Result<Option<T>> {
    match (first, second) {
        (Some(first), Some(second)) if first != second => {
            Err(bad_url(format!("the URL gives two {what}; leave one out")))
        }
        (first, second) => Ok(first.or(second)),
    }
}

/// Gives the number of the database too.
fn topology(url: &StoreUrl) -> Result<(Topology, u32)> {
    let path = url.path().trim_start_matches('/');
    let (topology, in_path) = match url.scheme() {
        "redis+sentinel" | "rediss+sentinel" => {
            let (master, database) = path.split_once('/').unwrap_or((path, ""));
            if master.is_empty() {
                return Err(bad_url(format!(
                    "the master's name is missing; write {}://HOST:PORT,HOST:PORT/NAME",
                    url.scheme()
                )));
            }
            let (user, password) = (url.option("sentinel_user"), url.option("sentinel_password"));
            let (master, login) = (master.to_owned(), Login::new(user, password, 0));
            (Topology::Sentinel { master, login }, database)
        }
        "redis+cluster" | "rediss+cluster" => (Topology::Cluster, path),
        "unix" => (Topology::Single, ""),
        _ => (Topology::Single, path),
    };
    // The text is not quoted, since in a mistyped URL it may be a password.
    let number = |text: Option<&str>| {
        let parsed = text.map(|text| text.trim().parse::<u32>()).transpose();
        parsed.map_err(|_| bad_url("the database is not a number; for a job, write ?prefix=NAME"))
    };
    let in_path = number((!in_path.is_empty()).then_some(in_path))?;
    let database = agreed("databases", in_path, number(url.option("db"))?)?.unwrap_or(0);
    if database != 0 && matches!(topology, Topology::Cluster) {
        return Err(bad_url(
            "a Redis Cluster has only database 0; to keep apart, write ?namespace=NAME",
        ));
    }
    Ok((topology, database))
}
