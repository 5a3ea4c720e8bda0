//! Finds out who waits for what: in a torchrun job, or at a server, on its own port or its admin port.

mod job;
mod render;
mod render_job;

use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use super::args::Target;
use super::exit::{Answer, Failure};
use super::{existing, output};
use crate::backend::Deadline;
use crate::{Bytes, Error, ErrorKind, Registry, Result};
use job::{Job, server_status, unreadable};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_STATUS: usize = 16 << 20;

type Cause = Box<dyn std::error::Error + Send + Sync>;

pub async fn run(
    registry: &Registry,
    target: &Target,
    job: Option<&str>,
    json: bool,
    timeout: Option<Duration>,
) -> Result<Answer, Failure> {
    let address = target.url.trim();
    let is_url = address
        .split_once("://")
        .is_some_and(|(scheme, _)| !scheme.eq_ignore_ascii_case("http"));
    let (server, job) = match is_url {
        true => from_store(registry, target, job, timeout).await?,
        false if target.tls.is_given() || job.is_some() => {
            let message = "an admin port has no TLS and no --job; for the store's own port, write tcp://HOST:PORT";
            return Err(Error::new(ErrorKind::InvalidArgument, message).into());
        }
        false => (Some(from_admin_port(address, timeout).await?), None),
    };
    if json {
        let mut all = server.unwrap_or_else(|| json!({}));
        if let (Some(all), Some(job)) = (all.as_object_mut(), job) {
            all.insert("job".into(), job.to_json());
        }
        output::json(&all)?;
        return Ok(Answer::Yes);
    }
    let server = server
        .map(serde_json::from_value)
        .transpose()
        .map_err(unreadable)?;
    output::line(match (job, server) {
        (Some(job), Some(server)) if job.report.state.is_alive() => {
            format!(
                "{}\n\nThe job's own store: {}",
                render_job::job(&job),
                render::figures(&server)
            )
        }
        (job, server) => {
            let parts = [
                job.as_ref().map(render_job::job),
                server.as_ref().map(render::server),
            ];
            Vec::from_iter(parts.into_iter().flatten()).join("\n\n")
        }
    })?;
    Ok(Answer::Yes)
}

/// The server's status is left out if a job is asked for.
async fn from_store(
    registry: &Registry,
    target: &Target,
    id: Option<&str>,
    timeout: Option<Duration>,
) -> Result<(Option<Value>, Option<Job>)> {
    let own_timeout = target.url(None)?.duration_option("timeout")?;
    let timeout = timeout.or(own_timeout).unwrap_or(DEFAULT_TIMEOUT);
    let store = existing::open(registry, target.url(Some(timeout))?).await?;
    let server = server_status(&*store).await;
    let id = match id {
        Some(id) => Some(id.to_owned()),
        None => job::only_one(&store, server.as_ref().err()).await?,
    }
    .map(|found| (found, id.is_some()));
    let outcome = match id {
        None => {
            if store.inner().is_some() {
                tracing::warn!(
                    "this is the status of the whole server, and not of the URL's prefix alone"
                );
            }
            (Some(server?), None)
        }
        Some((id, is_asked_for)) => {
            let job = Job::read(registry, &store, &id, server.as_ref().ok()).await?;
            (server.ok().filter(|_| !is_asked_for), Some(job))
        }
    };
    store.close().await.map(|()| outcome)
}

async fn from_admin_port(address: &str, timeout: Option<Duration>) -> Result<Value, Failure> {
    let addresses =
        super::serve::resolve("ADMIN_ADDR", address.trim_end_matches("/status"), "http://")?;
    let deadline = Deadline::for_call(timeout.unwrap_or(DEFAULT_TIMEOUT));
    let Some(fetched) = deadline.run(fetch(&addresses)).await else {
        return Err(Error::timeout(deadline.elapsed())
            .with_source(format!("{address} does not answer"))
            .into());
    };
    let message = format!(
        "no status from {address}, which must be the server's --admin, and within its --allow; for the \
         store's own port, write tcp://HOST:PORT"
    );
    Ok(fetched.map_err(|cause| Error::new(ErrorKind::Unreachable, message).with_source(cause))?)
}

async fn fetch(addresses: &[SocketAddr]) -> Result<Value, Cause> {
    let stream = tokio::net::TcpStream::connect(addresses).await?;
    let request = hyper::Request::get("/status").header("host", stream.peer_addr()?.to_string());
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response = sender
        .send_request(request.body(Empty::<Bytes>::new())?)
        .await?;
    let code = response.status();
    let body = Limited::new(response.into_body(), LONGEST_STATUS)
        .collect()
        .await?;
    let status = serde_json::from_slice::<Value>(&body.to_bytes()).ok();
    let status = status.filter(|status| status["awaited"].is_array());
    status.ok_or_else(|| format!("something else answers there ({code})").into())
}
