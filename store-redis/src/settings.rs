//! What a URL asks for.

use std::time::Duration;

use store_core::internal::{TlsFiles, bad_url, reconnect_window};
use store_core::{Endpoint, Result, StoreUrl};

use crate::dial::Login;
use crate::layout::Layout;

const SHORTEST_TTL: Duration = Duration::from_secs(1);
/// Well within what Redis can add to its clock, and what Lua's numbers hold exactly.
const LONGEST_TTL: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

pub(crate) enum Topology {
    Single,
    Sentinel { master: String, login: Login },
    Cluster,
}

pub(crate) struct Settings {
    pub(crate) topology: Topology,
    /// The server, the sentinels, or some nodes of the cluster.
    pub(crate) seeds: Vec<Endpoint>,
    pub(crate) login: Login,
    pub(crate) tls: Option<TlsFiles>,
    pub(crate) layout: Layout,
    pub(crate) ttl: Option<Duration>,
    pub(crate) replicas: u16,
    pub(crate) reconnect: Duration,
}

impl Settings {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        let (topology, database) = topology(url)?;
        let is_sentinel = matches!(topology, Topology::Sentinel { .. });
        let endpoints = url.endpoints(Some(if is_sentinel { 26379 } else { 6379 }))?;
        if endpoints.len() > 1 && matches!(topology, Topology::Single) {
            return Err(bad_url(format!(
                "{}:// takes one host; for several, write redis+cluster:// or redis+sentinel://",
                url.scheme()
            )));
        }
        if url.username().is_some() && url.password().is_none() {
            return Err(bad_url(
                "a name before the @ needs a password; write USER:PASSWORD@ or :PASSWORD@",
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
        Ok(Self {
            topology,
            seeds: endpoints,
            login: Login::new(url.username(), url.password(), database),
            tls: TlsFiles::from_url(url, url.scheme() == "rediss")?,
            layout,
            ttl,
            replicas: url.parsed_option("replicas")?.unwrap_or(0),
            reconnect: reconnect_window(url)?,
        })
    }
}

/// Gives the number of the database too.
fn topology(url: &StoreUrl) -> Result<(Topology, u32)> {
    let path = url.path().trim_start_matches('/');
    let (topology, database) = match url.scheme() {
        "redis+sentinel" => {
            let (master, database) = path.split_once('/').unwrap_or((path, ""));
            if master.is_empty() {
                return Err(bad_url(
                    "the master's name is missing; write redis+sentinel://HOST:PORT,HOST:PORT/NAME",
                ));
            }
            let (user, password) = (url.option("sentinel_user"), url.option("sentinel_password"));
            let (master, login) = (master.to_owned(), Login::new(user, password, 0));
            (Topology::Sentinel { master, login }, database)
        }
        "redis+cluster" if matches!(path, "" | "0") => (Topology::Cluster, ""),
        "redis+cluster" => {
            return Err(bad_url(
                "a Redis Cluster has only database 0; to keep apart, write ?namespace=NAME",
            ));
        }
        _ => (Topology::Single, path),
    };
    match database {
        "" => Ok((topology, 0)),
        number => number
            .parse()
            .map(|number| (topology, number))
            .map_err(|_| {
                bad_url(format!(
                    "{number:?} is not the number of a database; for a job, write ?prefix={number}"
                ))
            }),
    }
}
