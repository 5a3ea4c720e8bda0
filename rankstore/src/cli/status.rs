//! Finds out who waits for what: in a torchrun job, or at a server, on its own port or its admin port.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use store_core::text::escaped_json;
use store_job::{Diagnosis, Time, choose_job};
use store_tcp::status::Status;

use super::args::{TIME_FOR_A_LOOK, Target};
use super::exit::{Answer, Failure};
use super::{existing, output};
use crate::backend::Deadline;
use crate::{Bytes, Error, ErrorKind, Registry, Result};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const LONGEST_STATUS: usize = 16 << 20;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Only the first look may fail, since a store that was there may come back.
pub async fn watch<F: Future<Output = Result<String, Failure>>>(
    look: impl Fn() -> F,
    json: bool,
) -> Result<Answer, Failure> {
    let mut status = look().await?;
    loop {
        output::line(match (json, std::io::stdout().is_terminal()) {
            (true, _) => status,
            (false, true) => format!("{CLEAR_SCREEN}{}\n\n{status}", Time::now()),
            (false, false) => format!("{}\n{status}\n", Time::now()),
        })?;
        tokio::time::sleep(WATCH_INTERVAL).await;
        status = match look().await {
            Err(Failure::Store(error)) if json => {
                escaped_json(&json!({"error": error.to_string()}).to_string())
            }
            Err(Failure::Store(error)) => format!("no status: {error}"),
            other => other?,
        };
    }
}

pub async fn look(
    registry: &Registry,
    target: &Target,
    job: Option<&str>,
    json: bool,
    timeout: Option<Duration>,
) -> Result<String, Failure> {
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
        let mut all = server.map_or_else(|| json!({}), |server| json!(server));
        if let (Some(all), Some(job)) = (all.as_object_mut(), job) {
            all.insert("job".into(), job.to_json());
        }
        return Ok(escaped_json(&all.to_string()));
    }
    Ok(match (job, server) {
        (Some(job), Some(server)) if job.report.summary.state.is_alive() => {
            format!(
                "{job}\n\nThe job's own store: {}",
                server.describe_figures()
            )
        }
        (job, server) => {
            let parts = [
                job.map(|job| job.to_string()),
                server.as_ref().map(Status::describe),
            ];
            Vec::from_iter(parts.into_iter().flatten()).join("\n\n")
        }
    })
}

/// The server's status is left out if a job is asked for.
async fn from_store(
    registry: &Registry,
    target: &Target,
    id: Option<&str>,
    timeout: Option<Duration>,
) -> Result<(Option<Status>, Option<Diagnosis>)> {
    let store = existing::open(registry, target.url_for_a_look(timeout)?).await?;
    let server = Status::of(&*store).await;
    let id = match id {
        Some(id) => Some(id.to_owned()),
        None => choose_job(&store, server.as_ref().err()).await?,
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
            let job = Diagnosis::read(registry, &store, &id, server.as_ref().ok()).await?;
            (server.ok().filter(|_| !is_asked_for), Some(job))
        }
    };
    store.close().await.map(|()| outcome)
}

async fn from_admin_port(address: &str, timeout: Option<Duration>) -> Result<Status, Failure> {
    let addresses =
        super::serve::resolve("ADMIN_ADDR", address.trim_end_matches("/status"), "http://")?;
    let deadline = Deadline::for_call(timeout.unwrap_or(TIME_FOR_A_LOOK));
    let Some(fetched) = deadline.run(fetch(&addresses)).await else {
        return Err(Error::timeout(deadline.elapsed())
            .with_source(format!("{address} does not answer"))
            .into());
    };
    let message = format!(
        "no status from {address}, which must be the server's --admin, and within its --allow; for the \
         store's own port, write tcp://HOST:PORT"
    );
    let unreachable = |cause| Error::new(ErrorKind::Unreachable, message).with_source(cause);
    Ok(Status::from_json(&fetched.map_err(unreachable)?)?)
}

async fn fetch(addresses: &[SocketAddr]) -> Result<Bytes, Cause> {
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
    let body = body.to_bytes();
    match serde_json::from_slice::<Value>(&body).is_ok_and(|json| json["awaited"].is_array()) {
        true => Ok(body),
        false => Err(format!("something else answers there ({code})").into()),
    }
}
