//! Makes one connection, and checks what is at its other end.

use std::collections::HashMap;
use std::time::Duration;

use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, RedisResult,
    TlsCertificates, Value,
};
use store_core::backend::{TlsPems, Wakeups, bad_url};
use store_core::{Endpoint, Error, ErrorKind, Result};

use crate::connection::{LastReplaced, RedisConnection};
use crate::failure::{MAXCLIENTS_REACHED, classify, is_wrong_name, outage};
use crate::host_names::{FixedAddress, HostNames, ip};
use crate::settings::{Login, Settings};

/// The time for the whole handshake, after which another attempt is made.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// What a server runs as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ServerMode {
    Standalone,
    Sentinel,
    Cluster,
}

/// The reply to `HELLO`.
type Hello = HashMap<String, Value>;

fn field(hello: &Hello, name: &str) -> Option<String> {
    redis::from_redis_value_ref(hello.get(name)?).ok()
}

fn mode_of(hello: &Hello) -> ServerMode {
    match field(hello, "mode").as_deref() {
        Some("cluster") => ServerMode::Cluster,
        Some("sentinel") => ServerMode::Sentinel,
        _ => ServerMode::Standalone,
    }
}

pub(crate) struct Connected {
    pub(crate) connection: RedisConnection,
    pub(crate) is_replica: bool,
}

pub(crate) struct Dialer {
    tls: Option<TlsCertificates>,
    is_unix: bool,
    pub(crate) names: HostNames,
    last_replaced: LastReplaced,
}

impl Dialer {
    pub(crate) fn new(pems: Option<TlsPems>, settings: &Settings) -> Self {
        let tls = pems.map(|pems| {
            // The `redis` crate uses the process's provider. This fails if the program has chosen one.
            #[allow(deprecated)] // Only for lacking post-quantum key exchange. It needs no CMake.
            let _ = rustls::crypto::ring::default_provider().install_default();
            TlsCertificates {
                root_cert: pems.ca,
                client_tls: pems
                    .identity
                    .map(|(client_cert, client_key)| ClientTlsConfig {
                        client_cert,
                        client_key,
                    }),
            }
        });
        Self {
            tls,
            is_unix: settings.is_unix,
            names: HostNames::new(&settings.seeds),
            last_replaced: LastReplaced::default(),
        }
    }

    pub(crate) async fn dial(
        &self,
        address: &Endpoint,
        login: &Login,
        mode: ServerMode,
        wakeups: Wakeups,
    ) -> Result<Connected> {
        let names = match self.tls {
            Some(_) => self.names.candidates(address),
            None => vec![address.host().to_owned()],
        };
        let mut refusal = String::new();
        for name in &names {
            let client = self.client(name, address.port(), login)?;
            let handshake = self.handshake(client, address, login, wakeups.clone());
            match tokio::time::timeout(DIAL_TIMEOUT, handshake).await {
                Ok(Ok((connection, hello))) => {
                    if *name != names[0] {
                        self.names.learn(address, name.clone());
                    }
                    if mode_of(&hello) != mode {
                        return Err(self.wrong_mode(address, mode_of(&hello)));
                    }
                    let is_replica = field(&hello, "role").as_deref() == Some("replica");
                    return Ok(Connected {
                        connection,
                        is_replica,
                    });
                }
                Ok(Err(cause)) if is_wrong_name(&cause) => refusal = cause.to_string(),
                Ok(Err(cause))
                    if cause.is_connection_dropped() && !cause.is_connection_refusal() =>
                {
                    // Under TLS, a full server hangs up without a word.
                    let cause = format!(
                        "{cause} ({}? has it {MAXCLIENTS_REACHED}?)",
                        self.tls_hint()
                    );
                    return Err(outage(address, cause));
                }
                Ok(Err(cause)) => return Err(classify(address, &cause)),
                Err(_) => {
                    return Err(outage(
                        address,
                        format!("it does not answer ({}?)", self.tls_hint()),
                    ));
                }
            }
        }
        let fix = match mode {
            ServerMode::Cluster => "; list its name in the URL, or set cluster-announce-hostname",
            _ => "; write its name in the URL, or under Sentinel set announce-hostnames",
        };
        let message =
            format!("TLS failed: the certificate of {address} is for none of {names:?}{fix}");
        Err(Error::new(ErrorKind::CredentialsRefused, message).with_source(refusal))
    }

    async fn handshake(
        &self,
        client: redis::Client,
        address: &Endpoint,
        login: &Login,
        wakeups: Wakeups,
    ) -> RedisResult<(RedisConnection, Hello)> {
        let mut config = AsyncConnectionConfig::new();
        if let Some(ip) = ip(address) {
            config = config.set_dns_resolver(FixedAddress(ip));
        }
        let mut connection =
            RedisConnection::connect(client, config, wakeups, self.last_replaced.clone()).await?;
        let mut hello = redis::cmd("HELLO");
        let (hello, server) =
            tokio::try_join!(connection.query(hello.arg(3)), connection.server_info())?;
        if login.database != 0 && mode_of(&hello) == ServerMode::Standalone {
            connection
                .query::<()>(redis::cmd("SELECT").arg(login.database))
                .await?;
        }
        connection.server = server;
        Ok((connection, hello))
    }

    /// A server with TLS hangs up on plain text, and one without it waits for more.
    fn tls_hint(&self) -> &str {
        match self.tls {
            Some(_) => "does it use TLS",
            None => "does it need TLS, by rediss:// or tls=true",
        }
    }

    fn client(&self, host: &str, port: u16, login: &Login) -> Result<redis::Client> {
        let host = host.to_owned();
        let target = match self.tls {
            None if self.is_unix => ConnectionAddr::Unix(host.into()),
            None => ConnectionAddr::Tcp(host, port),
            Some(_) => ConnectionAddr::TcpTls {
                host,
                port,
                insecure: false,
                tls_params: None,
            },
        };
        let keepalive = socket2::TcpKeepalive::new()
            .with_time(Duration::from_secs(15))
            .with_interval(Duration::from_secs(5));
        let tcp = TcpSettings::default()
            .set_nodelay(true)
            .set_keepalive(keepalive);
        let client = target.into_connection_info().and_then(|info| {
            let info = info
                .set_tcp_settings(tcp)
                .set_redis_settings(login.credentials.clone());
            match self.tls.clone() {
                Some(certificates) => redis::Client::build_with_tls(info, certificates),
                None => redis::Client::open(info),
            }
        });
        client.map_err(|cause| bad_url("cannot use the TLS files").with_source(cause.to_string()))
    }

    fn wrong_mode(&self, address: &Endpoint, found: ServerMode) -> Error {
        let (what, suffix, path) = match found {
            ServerMode::Cluster => ("a node of a Redis Cluster", "+cluster", ""),
            ServerMode::Sentinel => ("a Sentinel", "+sentinel", "/MASTER_NAME"),
            ServerMode::Standalone => ("a single server", "", ""),
        };
        let scheme = if self.tls.is_some() {
            "rediss"
        } else {
            "redis"
        };
        let server = if self.is_unix {
            "HOST:PORT".to_owned()
        } else {
            address.to_string()
        };
        bad_url(format!(
            "the server is {what}; write {scheme}{suffix}://{server}{path}"
        ))
    }
}
