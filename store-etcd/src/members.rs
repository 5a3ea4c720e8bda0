//! Keeps one connection, to any member that works.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::Stream;
use prost::Message;
use store_core::backend::{Cached, TlsPems};
use store_core::{Endpoint, Error, ErrorKind, Result};
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::failure::{classify, outage, transport_failure, unexpected_reply};
use crate::messages::{Authenticate, AuthenticateReply, Ignored, Range, RangeReply};

const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// etcd drops a client that pings more often than every 5 s.
const PING_INTERVAL: Duration = Duration::from_secs(6);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct MemberConnection {
    pub(crate) endpoint: Endpoint,
    channel: Channel,
    token: Option<AsciiMetadataValue>,
}

impl MemberConnection {
    async fn prepare<T>(&self, message: T) -> Result<(Grpc<Channel>, Request<T>), Status> {
        let mut request = Request::new(message);
        // A member that is cut off from the others then fails at once, and ends its watches.
        (request.metadata_mut()).insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = &self.token {
            request.metadata_mut().insert("token", token.clone());
        }
        let mut grpc = Grpc::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready()
            .await
            .map_err(|cause| Status::from_error(cause.into()))?;
        Ok((grpc, request))
    }

    pub(crate) async fn call<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        message: impl Message + 'static,
    ) -> Result<R, Status> {
        let (mut grpc, request) = self.prepare(message).await?;
        let reply = grpc.unary(
            request,
            PathAndQuery::from_static(method),
            ProstCodec::default(),
        );
        Ok(reply.await?.into_inner())
    }

    pub(crate) async fn stream<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        requests: impl Stream<Item: Message + 'static> + Send + 'static,
    ) -> Result<Streaming<R>, Status> {
        let (mut grpc, request) = self.prepare(requests).await?;
        let method = PathAndQuery::from_static(method);
        let replies = grpc.streaming(request, method, ProstCodec::default());
        Ok(replies.await?.into_inner())
    }
}

/// The dialer is apart from [`Members`], which holds a connection in the making and so must not be held by it.
struct Dialer {
    targets: Vec<(Endpoint, tonic::transport::Endpoint)>,
    login: Option<Authenticate>,
    uses_tls: bool,
    /// The index starts at random, which spreads a job's ranks over the members.
    next_target: AtomicUsize,
}

impl Dialer {
    async fn dial(self: Arc<Self>) -> Result<MemberConnection> {
        let turn = self.next_target.fetch_add(1, Ordering::Relaxed);
        let (endpoint, target) = &self.targets[turn % self.targets.len()];
        let connecting = async {
            let channel = target.connect().await;
            let member = MemberConnection {
                endpoint: endpoint.clone(),
                channel: channel.map_err(|cause| transport_failure(endpoint, &cause))?,
                token: None,
            };
            // A hung member still accepts connections, but does not answer even this.
            let status = member.call::<Ignored>("/etcdserverpb.Maintenance/Status", Ignored {});
            match status
                .await
                .map_err(|status| (classify(endpoint, &status), status))
            {
                Err((error, status)) if std::error::Error::source(&status).is_some() => {
                    Err(self.with_hint(error))
                }
                _ => Ok(member),
            }
        };
        let connected = tokio::time::timeout(DIAL_TIMEOUT, connecting).await;
        let mut member =
            connected.unwrap_or_else(|_| Err(outage(endpoint, "it does not answer")))?;
        member.token = self.authenticate(&member).await?;
        Ok(member)
    }

    fn with_hint(&self, error: Error) -> Error {
        Error::new(error.kind(), error.to_string()).with_source(match self.uses_tls {
            true => "does it need cert and key?",
            false => "is it etcd's client port, and does it need tls=true?",
        })
    }

    async fn authenticate(&self, member: &MemberConnection) -> Result<Option<AsciiMetadataValue>> {
        let Some(login) = self.login.clone() else {
            return Ok(None);
        };
        match member.call("/etcdserverpb.Auth/Authenticate", login).await {
            Ok(AuthenticateReply { token }) => {
                token.parse().map(Some).map_err(|_| unexpected_reply())
            }
            // As with etcd's own client, a login may be given before it is needed.
            Err(status) if status.message().contains("authentication is not enabled") => Ok(None),
            Err(status) => Err(classify(&member.endpoint, &status)),
        }
    }
}

pub(crate) struct Members {
    dialer: Arc<Dialer>,
    current: Cached<MemberConnection>,
}

impl Members {
    pub(crate) fn new(
        endpoints: Vec<Endpoint>,
        login: Option<Authenticate>,
        pems: Option<TlsPems>,
    ) -> Result<Arc<Self>> {
        let tls = pems.map(tls_config);
        let targets = endpoints.into_iter().map(|endpoint| {
            let target = target(&endpoint, tls.clone()).map_err(|cause| {
                let cause = transport_failure(&endpoint, &cause).to_string();
                Error::new(ErrorKind::BadUrl, "cannot use the host or the TLS files")
                    .with_source(cause)
            });
            Ok((endpoint, target?))
        });
        let targets: Vec<_> = targets.collect::<Result<_>>()?;
        Ok(Self::with_dialer(Arc::new(Dialer {
            next_target: fastrand::usize(..targets.len().max(1)).into(),
            targets,
            login,
            uses_tls: tls.is_some(),
        })))
    }

    fn with_dialer(dialer: Arc<Dialer>) -> Arc<Self> {
        let current = Cached::default();
        Arc::new(Self { dialer, current })
    }

    /// Both share one dialer, so that a connection which replaces another goes to the next member.
    pub(crate) fn with_own_connection(&self) -> Arc<Self> {
        Self::with_dialer(Arc::clone(&self.dialer))
    }

    pub(crate) async fn current(&self) -> Result<Arc<MemberConnection>> {
        self.current.get(|| Arc::clone(&self.dialer).dial()).await
    }

    /// The error for `status`. If the member is to blame, the next request goes to another.
    pub(crate) fn failed(&self, member: &Arc<MemberConnection>, status: &Status) -> Error {
        // Authentication was switched on after this connection was made.
        let is_login_due = self.dialer.login.is_some()
            && member.token.is_none()
            && status.message().contains("user name is empty");
        let error = match is_login_due {
            true => outage(&member.endpoint, status.message()),
            false => classify(&member.endpoint, status),
        };
        if error.kind() == ErrorKind::Unreachable {
            self.current.discard(member);
        }
        error
    }

    pub(crate) async fn call<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        message: impl Message + 'static,
    ) -> Result<R> {
        let member = self.current().await?;
        (member.call(method, message).await).map_err(|status| self.failed(&member, &status))
    }

    pub(crate) async fn range(&self, range: Range) -> Result<RangeReply> {
        self.call("/etcdserverpb.KV/Range", range).await
    }

    pub(crate) fn disconnect(&self) {
        self.current.clear();
    }
}

fn tls_config(pems: TlsPems) -> ClientTlsConfig {
    let config = match pems.ca {
        Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    match pems.identity {
        Some((cert, key)) => config.identity(Identity::from_pem(cert, key)),
        None => config,
    }
}

fn target(
    endpoint: &Endpoint,
    tls: Option<ClientTlsConfig>,
) -> Result<tonic::transport::Endpoint, tonic::transport::Error> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    let target = tonic::transport::Endpoint::from_shared(format!("{scheme}://{endpoint}"))?
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT);
    match tls {
        // The name to verify lacks the brackets of an IPv6 address.
        Some(tls) => target.tls_config(tls.domain_name(endpoint.host())),
        None => Ok(target),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_half_made_connection_does_not_keep_its_owner_alive() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = Endpoint::new("127.0.0.1", silent.local_addr().unwrap().port());
        let members = Members::new(vec![endpoint], None, None).unwrap();
        assert!(members.current().now_or_never().is_none());
        assert_eq!(Arc::strong_count(&members), 1);
    }
}
