//! Makes one connection, and checks what is at its other end.

use std::collections::HashMap;
use std::time::Duration;

use redis::io::tcp::TcpSettings;
use redis::{
    ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo,
    TlsCertificates, Value,
};
use store_core::backend::Wakeups;
use store_core::internal::{TlsPems, bad_url};
use store_core::{Endpoint, Error, Result};

use crate::failure::{classify, outage};
use crate::link::Link;

/// For the whole handshake, after which another attempt is made.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Login(RedisConnectionInfo);

impl Login {
    pub(crate) fn new(user: Option<&str>, password: Option<&str>, database: u32) -> Self {
        let mut login = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP3)
            .set_skip_set_lib_name()
            .set_db(database.into());
        if let Some(user) = user {
            login = login.set_username(user);
        }
        if let Some(password) = password {
            login = login.set_password(password);
        }
        Self(login)
    }
}

/// What a server runs as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Standalone,
    Sentinel,
    Cluster,
}

pub(crate) struct Connected {
    pub(crate) link: Link,
    pub(crate) is_replica: bool,
}

pub(crate) struct Dialler {
    tls: Option<TlsCertificates>,
}

impl Dialler {
    pub(crate) fn new(pems: Option<TlsPems>) -> Self {
        let tls = pems.map(|pems| {
            // The crate uses the process's provider. This fails if the program has chosen one.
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
        Self { tls }
    }

    pub(crate) async fn dial(
        &self,
        address: &Endpoint,
        login: &Login,
        mode: Mode,
        wakeups: Wakeups,
    ) -> Result<Connected> {
        let client = self.client(address, login)?;
        let handshake = async {
            let link = Link::connect(&client, wakeups).await?;
            let hello = link.query(redis::cmd("HELLO").arg(3)).await?;
            Ok::<(_, HashMap<String, Value>), _>((link, hello))
        };
        let Ok(greeted) = tokio::time::timeout(DIAL_TIMEOUT, handshake).await else {
            return Err(outage(address, self.with_hint("it does not answer")));
        };
        let (link, hello) = greeted.map_err(|cause: redis::RedisError| {
            match cause.is_connection_dropped() && !cause.is_connection_refusal() {
                true => outage(address, self.with_hint(&cause.to_string())),
                false => classify(address, &cause),
            }
        })?;
        let field = |name| {
            (hello.get(name)).and_then(|value| redis::from_redis_value_ref::<String>(value).ok())
        };
        let found = match field("mode").as_deref() {
            Some("cluster") => Mode::Cluster,
            Some("sentinel") => Mode::Sentinel,
            _ => Mode::Standalone,
        };
        if found != mode {
            return Err(wrong_mode(address, found));
        }
        Ok(Connected {
            link,
            is_replica: field("role").as_deref() == Some("replica"),
        })
    }

    /// A server with TLS hangs up on plain text, and one without it waits for more.
    fn with_hint(&self, cause: &str) -> String {
        match self.tls {
            Some(_) => format!("{cause} (does it use TLS?)"),
            None => format!("{cause} (does it need TLS, by rediss:// or tls=true?)"),
        }
    }

    fn client(&self, address: &Endpoint, login: &Login) -> Result<redis::Client> {
        let (host, port) = (address.host().to_owned(), address.port());
        let target = match self.tls {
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
                .set_redis_settings(login.0.clone());
            match self.tls.clone() {
                Some(certificates) => redis::Client::build_with_tls(info, certificates),
                None => redis::Client::open(info),
            }
        });
        client.map_err(|cause| bad_url("cannot use the TLS files").with_source(cause.to_string()))
    }
}

fn wrong_mode(address: &Endpoint, found: Mode) -> Error {
    bad_url(match found {
        Mode::Cluster => {
            format!("{address} is a node of a Redis Cluster; write redis+cluster://{address}")
        }
        Mode::Sentinel => {
            format!("{address} is a Sentinel; write redis+sentinel://{address}/MASTER_NAME")
        }
        Mode::Standalone => format!("{address} is a single server; write redis://{address}"),
    })
}
