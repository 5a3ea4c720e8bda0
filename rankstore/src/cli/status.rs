//! Asks a server's admin port who waits for what.

use std::fmt::Write;
use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use super::exit::{Answer, Failure};
use super::output::{self, escaped};
use crate::backend::Deadline;
use crate::{Bytes, Error, ErrorKind};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_STATUS: usize = 16 << 20;
const GROUPS_SHOWN: usize = 15;
const KEYS_SHOWN: usize = 3;

type Cause = Box<dyn std::error::Error + Send + Sync>;

pub async fn run(address: &str, json: bool, timeout: Option<Duration>) -> Result<Answer, Failure> {
    let addresses = super::serve::resolve(
        "ADMIN_ADDR",
        address.trim().trim_end_matches("/status"),
        "http://",
    )?;
    let deadline = Deadline::for_call(timeout.unwrap_or(DEFAULT_TIMEOUT));
    let status = match deadline.run(fetch(&addresses)).await {
        Some(fetched) => fetched.map_err(|cause| {
            let message = format!(
                "no status from {address}, which must be the server's --admin, and within its --allow"
            );
            Error::new(ErrorKind::Unreachable, message).with_source(cause)
        })?,
        None => {
            return Err(Error::timeout(deadline.elapsed())
                .with_source(format!("{address} does not answer"))
                .into());
        }
    };
    output::line(if json {
        status.to_string()
    } else {
        render(&status)
    })?;
    Ok(Answer::Yes)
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

fn render(status: &Value) -> String {
    let memory = &status["memory"];
    let [data, waits, buffers, limit] =
        ["data", "waits", "buffers", "limit"].map(|part| number(&memory[part]));
    let mut text = format!(
        "rankstore {}, up {}\nconnections  {}, of which {} wait\nkeys         {}, and {}\n\
         memory       {} of {} (data {}, waits {}, buffers {})",
        string(&status["version"]),
        time(&status["uptime_seconds"]),
        number(&status["connections"]),
        number(&status["waiting_clients"]),
        number(&status["keys"]),
        counted(&status["queues"], "queue"),
        size(data.saturating_add(waits).saturating_add(buffers)),
        size(limit),
        size(data),
        size(waits),
        size(buffers),
    );
    if number(&status["ranks_joined"]) > 0 {
        let _ = write!(
            text,
            "\njoined       {}",
            counted(&status["ranks_joined"], "rank")
        );
    }
    let dropped = status["dropped"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, count)| number(count) > 0);
    let dropped = Vec::from_iter(
        dropped.map(|(reason, count)| format!("{} {}", number(count), escaped(reason))),
    );
    if !dropped.is_empty() {
        let _ = write!(text, "\ndropped      {}", dropped.join(", "));
    }
    section(
        &mut text,
        "Open barriers",
        &status["barriers"],
        &status["barrier_count"],
        |barrier| {
            let (arrived, expected) = (number(&barrier["arrived"]), number(&barrier["expected"]));
            format!(
                "{}: {arrived} of {expected} arrived\n    {}",
                string(&barrier["key"]),
                crowd(barrier)
            )
        },
    );
    section(
        &mut text,
        "Awaited keys",
        &status["awaited"],
        &status["awaited_group_count"],
        awaited,
    );
    if number(&status["waiting_clients"]) == 0 {
        text += "\n\nNobody is waiting.";
    }
    text
}

fn section(
    text: &mut String,
    title: &str,
    entries: &Value,
    total: &Value,
    entry: impl Fn(&Value) -> String,
) {
    let entries = Vec::from_iter(items(entries).take(GROUPS_SHOWN).map(entry));
    if !entries.is_empty() {
        let _ = write!(text, "\n\n{title}\n  {}", entries.join("\n  "));
    }
    if let more @ 1.. = number(total).saturating_sub(entries.len() as u64) {
        let _ = write!(text, "\n  and {more} more");
    }
}

fn awaited(group: &Value) -> String {
    let pattern = string(&group["pattern"]);
    if number(&group["key_count"]) == 1 {
        return format!("{pattern}\n    {}", crowd(group));
    }
    let keys = items(&group["keys"]).take(KEYS_SHOWN);
    let keys = keys.map(|key| format!("{} ({})", string(&key["key"]), number(&key["clients"])));
    let (count, most_wanted) = (number(&group["key_count"]), Vec::from_iter(keys).join(", "));
    format!(
        "{pattern}: {count} keys\n    {}\n    most wanted: {most_wanted}",
        crowd(group)
    )
}

fn crowd(crowd: &Value) -> String {
    let hosts = items(&crowd["hosts"]).map(|host| {
        format!(
            "{} ({})",
            string(&host["address"]),
            number(&host["clients"])
        )
    });
    let hosts = Vec::from_iter(hosts);
    let mut text = format!("{} waiting", counted(&crowd["clients"], "client"));
    if !hosts.is_empty() {
        let _ = write!(
            text,
            " for up to {}, from {}",
            time(&crowd["longest_wait_seconds"]),
            hosts.join(", ")
        );
    }
    if let more @ 1.. = number(&crowd["host_count"]).saturating_sub(hosts.len() as u64) {
        let _ = write!(text, " and {more} more");
    }
    text
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn number(value: &Value) -> u64 {
    value.as_f64().unwrap_or_default() as u64
}

fn string(value: &Value) -> String {
    match value.as_str().unwrap_or_default() {
        "" => "\"\"".into(),
        text => escaped(text),
    }
}

fn counted(count: &Value, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        number(count),
        if number(count) == 1 { "" } else { "s" }
    )
}

fn time(seconds: &Value) -> String {
    humantime::format_duration(Duration::from_secs(number(seconds))).to_string()
}

fn size(bytes: u64) -> String {
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} B"),
        1 => format!("{:.1} KiB", bytes as f64 / f64::from(1 << 10)),
        2 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
