//! From a `tcp://` URL to a handle.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use store_core::backend::{Backoff, Deadline, Reconnection, bad_url};
use store_core::{Endpoint, Error, Result, StoreUrl};
use store_proto::handshake::Token;

use crate::client::{Client, Credentials, Protocol, ServerCalls, discover};
use crate::env;
use crate::host::{self, Host};
use crate::server::{Linger, Server, ServerBuilder};
use crate::store::TcpStore;
use crate::tls::{Tls, TlsChoice};
use crate::token;

const DEFAULT_RECONNECT: Duration = Duration::from_secs(5);

struct Options {
    endpoint: Endpoint,
    token: Option<Token>,
    protocol: Protocol,
    /// For the server's status.
    rank: Option<u32>,
    world_size: Option<u32>,
    wait_for_workers: bool,
    reconnect: Duration,
    hosts: bool,
    bind: Option<SocketAddr>,
    linger: Option<Duration>,
    server: ServerBuilder,
}

impl Options {
    fn read(url: &StoreUrl) -> Result<Self> {
        let token = token::of_url(url)?;
        url.reject_path()?;
        let Ok([endpoint]) = <[_; 1]>::try_from(url.endpoints(None)?) else {
            return Err(bad_url("tcp:// takes one host"));
        };
        let is_member = !url.is_visitor();
        let serve = url.bool_option("serve")?.unwrap_or(url.rank()? == Some(0));
        let bind = url.option("bind").map(|b| bind_address(b, endpoint.port()));
        let mut server = (Server::builder().mark(url.option("mark"))).with_token(token.clone());
        for network in url
            .option("allow")
            .into_iter()
            .flat_map(|all| all.split(','))
        {
            let refused = |error| bad_url("bad option allow").with_source(error);
            server = server.allow(network).map_err(refused)?;
        }
        let options = Self {
            protocol: Protocol::from_url(url)?,
            rank: url.rank()?.or_else(env::own_rank).filter(|_| is_member),
            world_size: url.world_size()?,
            wait_for_workers: url.bool_option("wait_for_workers")? == Some(true) && is_member,
            reconnect: (url.duration_option("reconnect")?).unwrap_or(DEFAULT_RECONNECT),
            hosts: serve && is_member && !env::is_agents_port(endpoint.port()),
            bind: bind.transpose()?,
            linger: url.duration_option("linger")?,
            endpoint,
            token,
            server,
        };
        if options.wait_for_workers && options.world_size.is_none() {
            return Err(bad_url("wait_for_workers=true needs world_size"));
        }
        if options.endpoint.port() == 0 && !options.hosts {
            return Err(bad_url("port 0 is only for a handle that hosts the server"));
        }
        Ok(options)
    }
}

fn bind_address(text: &str, port: u16) -> Result<SocketAddr> {
    let ip = text.trim_matches(['[', ']']).parse::<IpAddr>();
    let address = ip.map(|ip| SocketAddr::new(ip, port)).or(text.parse());
    address.map_err(|_| {
        bad_url(format!(
            "bad option bind={text}: write an IP address, with or without a port"
        ))
    })
}

pub(crate) async fn open(url: StoreUrl) -> Result<TcpStore> {
    let options = Options::read(&url)?;
    let tls = TlsChoice::from_url(&url)?;
    let info = url.finish()?;
    let opened = async { start(url, options, tls.load_off_runtime().await?).await }.await;
    opened.map_err(|error| error.with_store(info.url()))
}

async fn start(mut url: StoreUrl, options: Options, tls: Option<Tls>) -> Result<TcpStore> {
    let endpoint = &options.endpoint;
    let server = match options.hosts {
        true => Some(
            (options.server.clone())
                .serve_with(host::listen_for(endpoint, options.bind)?, tls.as_ref())?,
        ),
        false => None,
    };
    let own_address = (server.as_ref()).map(|server| host::own_address(server.local_addr()));
    if let (0, Some(address)) = (endpoint.port(), own_address) {
        let host = endpoint.to_string();
        url = url.with_authority(format!("{}{}", &host[..host.len() - 1], address.port()));
    }
    let info = url.finish()?;
    let linger = Linger {
        world_size: options.world_size,
        at_most: options.linger.unwrap_or(info.timeout()),
    };

    let deadline = Deadline::for_call(info.timeout());
    let resolve = || async move {
        match own_address {
            Some(address) => Ok(vec![address]),
            None => resolve(endpoint).await,
        }
    };
    let credentials = Credentials::new(tls, options.token.clone());
    let discovered = discover(
        resolve,
        credentials,
        &info,
        Reconnection::new(options.reconnect),
    )
    .await;
    let connected = discovered.map_err(|error| match deadline.has_passed() {
        true => env::explain_absent_host(&url, error),
        false => error,
    })?;
    let client = Client::start(connected, options.protocol, options.rank, info)?;
    if let Some(world_size) = options.world_size {
        let awaited = options.wait_for_workers.then_some(world_size);
        join(&*client.server, awaited, deadline).await?;
    }
    // The server becomes a host last, so that an open that fails stops it without lingering.
    let host = server.map(|server| Host::new(server, linger));
    Ok(TcpStore::new(client, host))
}

async fn resolve(endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    // An IP address is parsed in place, with no lookup.
    let addresses = tokio::net::lookup_host((endpoint.host(), endpoint.port())).await?;
    Ok(addresses.collect())
}

async fn join(client: &dyn ServerCalls, awaited: Option<u32>, deadline: Deadline) -> Result<()> {
    let timed_out = || Error::timeout(deadline.elapsed());
    let counted = deadline.with_grace().run(client.join(1)).await;
    counted.unwrap_or_else(|| Err(timed_out().with_unknown_outcome()))?;
    let Some(world_size) = awaited else {
        return Ok(());
    };
    let mut joined = 1;
    // The protocol can wait for a key, but not for a count.
    let all_joined = deadline.run(async {
        let mut pauses = Backoff::new(Duration::from_millis(2), Duration::from_millis(200));
        loop {
            joined = client.ranks_joined().await?;
            if joined >= i64::from(world_size) {
                return Ok(());
            }
            pauses.pause().await;
        }
    });
    all_joined.await.unwrap_or_else(|| {
        Err(timed_out().with_source(format!("{joined} of {world_size} ranks joined")))
    })
}
