use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use store_core::backend::off_runtime;
use store_core::text::shown_address;

use super::exit::{Answer, Failure};
use super::tls::Tls;
use super::{output, tokens, variables};
use crate::{Error, ErrorKind, Registry, Result, Server, ServerBuilder, StoreUrl};

#[derive(clap::Args)]
pub struct Serve {
    /// The address to bind. Port 0 picks a free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:29500")]
    listen: String,
    /// Serve /healthz, /metrics and /status over HTTP here, such as 127.0.0.1:29501
    #[arg(long, value_name = "ADDR")]
    admin: Option<String>,
    /// Answer from this store, such as sqlite:///data/store or tcp://ROOT:29500, instead of from memory
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Admit only these networks or addresses, such as 10.0.0.0/8, and those with a token. Repeat it, or use commas
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow: Vec<String>,
    /// Give each tenant in this TOML file a store of its own. SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    tokens: Option<PathBuf>,
    #[command(flatten)]
    tls: Tls,
    #[command(flatten)]
    limits: Limits,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct Limits {
    /// The longest key [default: 8KiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_key_size: Option<usize>,
    /// The largest value, also after an append [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_value_size: Option<usize>,
    /// The most keys in one request [default: 131072]
    #[arg(long, value_name = "N")]
    max_request_keys: Option<NonZeroUsize>,
    /// The longest request [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_request_size: Option<usize>,
    /// The most connections at once [default: 250000]
    #[arg(long, value_name = "N")]
    max_connections: Option<NonZeroUsize>,
    /// The memory for data, waits and buffers together [default: 4GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    max_memory: Option<usize>,
    /// The time for TLS, the token and the first request [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_time)]
    handshake_timeout: Option<Duration>,
    /// The silence after which TCP probes a peer [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = parse_time)]
    keepalive: Option<Duration>,
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let stem = (text.strip_suffix("ib").or(text.strip_suffix('i'))).unwrap_or(&text);
    let size = match stem.ends_with(['k', 'm', 'g', 't']) {
        // Every unit is binary here, while `bytesize` takes a bare letter for a power of 1000.
        true => format!("{stem}ib").parse().ok().map(|ByteSize(size)| size),
        // A fraction of bytes is refused, since its unit was probably forgotten.
        false => text.strip_suffix('b').unwrap_or(&text).trim().parse().ok(),
    };
    (size.and_then(|size| usize::try_from(size).ok()))
        .filter(|size| (64..usize::MAX).contains(size))
        .ok_or("write a size from 64 bytes up, in bytes, KiB, MiB or GiB, such as 8MiB")
}

pub fn parse_memory(text: &str) -> Result<usize, &'static str> {
    let size = parse_size(text).ok().filter(|size| *size >= 64 << 10);
    size.ok_or("write a size from 64KiB up, in KiB, MiB or GiB, such as 512MiB")
}

fn parse_time(text: &str) -> Result<Duration, String> {
    match crate::parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be more than zero".into()),
        parsed => parsed.map_err(|cause| cause.to_string()),
    }
}

pub async fn run(
    registry: &Registry,
    serve: Serve,
    timeout: Option<Duration>,
) -> Result<Answer, Failure> {
    let addresses = resolve("--listen", &serve.listen, "tcp://")?;
    let upstream = serve
        .upstream
        .as_deref()
        .map(str::parse::<StoreUrl>)
        .transpose()?;
    if serve.tokens.is_none() && serve.allow.is_empty() && !serve.tls.is_given() {
        variables::check_meant_open(&addresses)?;
    }
    let tokens = serve.tokens.clone();
    let mut builder = configure(serve)?;
    if let Some(url) = upstream {
        builder = builder.upstream(
            registry.clone(),
            timeout.into_iter().fold(url, StoreUrl::with_timeout),
        );
    }
    // Signals are handled before the address is printed, so that its reader may send one.
    let cannot_handle = |cause| Failure::io("cannot handle signals", cause);
    let mut stop = std::pin::pin!(stop_signal().map_err(cannot_handle)?);
    let reload = reload_on_hangup(tokens).map_err(cannot_handle)?;
    // Opening an upstream may take long, and a signal must end that too.
    let server = tokio::select! {
        server = off_runtime(move || builder.bind(addresses.as_slice())) => server?,
        () = &mut stop => return Ok(Answer::Yes),
    };
    let admin = (server.admin_addr()).map(|address| format!("\nadmin on http://{address}"));
    output::line(format_args!(
        "listening on {}{}",
        server.url(),
        admin.unwrap_or_default()
    ))?;
    tokio::select! {
        () = stop => {}
        Some(()) = reload(&server) => {}
    }
    server.shutdown().await;
    Ok(Answer::Yes)
}

/// The function that it gives reads the `file` again at each SIGHUP, and ends only if there is no file.
#[cfg(unix)]
fn reload_on_hangup(file: Option<PathBuf>) -> io::Result<impl AsyncFnOnce(&Server) -> Option<()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let hangup = file
        .as_ref()
        .map(|_| signal(SignalKind::hangup()))
        .transpose()?;
    Ok(async move |server: &Server| {
        let (file, mut hangup) = file.zip(hangup)?;
        loop {
            hangup.recv().await?;
            match async { server.set_tenants(tokens::read(&file)?).await }.await {
                Ok(()) => tracing::info!("the tenants are now those of {file:?}"),
                Err(error) => tracing::error!("{error}; the tenants stay as they were"),
            }
        }
    })
}

#[cfg(not(unix))]
fn reload_on_hangup(_: Option<PathBuf>) -> io::Result<impl AsyncFnOnce(&Server) -> Option<()>> {
    Ok(async |_: &Server| None)
}

fn configure(
    Serve {
        admin,
        allow,
        tokens,
        tls,
        limits,
        ..
    }: Serve,
) -> Result<ServerBuilder> {
    fn given<T>(
        builder: ServerBuilder,
        value: Option<T>,
        set: fn(ServerBuilder, T) -> ServerBuilder,
    ) -> ServerBuilder {
        value.into_iter().fold(builder, set)
    }
    let admin = admin
        .map(|text| resolve("--admin", &text, "http://"))
        .transpose()?;
    let mut builder =
        (allow.iter()).try_fold(Server::builder(), |builder, network| builder.allow(network))?;
    builder = given(
        builder,
        admin.and_then(|addresses| addresses.first().copied()),
        ServerBuilder::admin,
    );
    let tenants = tokens.as_deref().map(tokens::read).transpose()?;
    builder = given(builder, tenants, ServerBuilder::tenants);
    builder = given(builder, limits.max_key_size, ServerBuilder::max_key_len);
    builder = given(builder, limits.max_value_size, ServerBuilder::max_value_len);
    builder = given(
        builder,
        limits.max_request_keys.map(usize::from),
        ServerBuilder::max_request_keys,
    );
    builder = given(
        builder,
        limits.max_request_size,
        ServerBuilder::max_request_len,
    );
    builder = given(
        builder,
        limits.max_connections.map(usize::from),
        ServerBuilder::max_connections,
    );
    builder = given(builder, limits.max_memory, ServerBuilder::max_memory);
    builder = given(
        builder,
        limits.handshake_timeout,
        ServerBuilder::handshake_timeout,
    );
    builder = given(builder, limits.keepalive, ServerBuilder::keepalive);
    match (tls.tls_ca, tls.tls_cert, tls.tls_key) {
        (Some(ca), Some(cert), Some(key)) => Ok(builder.tls(ca, cert, key)),
        (None, None, None) => Ok(builder),
        _ => Err(Error::new(
            ErrorKind::InvalidArgument,
            "--tls-ca, --tls-cert and --tls-key go together; give all three",
        )),
    }
}

/// `text` may have the `scheme` before it, as the server prints it.
pub fn resolve(what: &str, text: &str, scheme: &str) -> Result<Vec<SocketAddr>> {
    let text = text.trim();
    if text.contains('@') {
        return Err(Error::new(
            ErrorKind::BadUrl,
            format!("{what} takes no user or password"),
        ));
    }
    let address = text
        .strip_prefix(scheme)
        .unwrap_or(text)
        .trim_end_matches('/');
    address
        .to_socket_addrs()
        .map(Vec::from_iter)
        .map_err(|cause| {
            let message = format!(
                "cannot use {:?} for {what}; write HOST:PORT, such as 0.0.0.0:29500 or [::]:29500",
                shown_address(text)
            );
            Error::new(ErrorKind::BadUrl, message).with_source(cause)
        })
}

#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    // A batch script has it ignored, so that the server outlasts a scheduler's signal to the whole job.
    let terminate = Some(SignalKind::terminate()).filter(|kind| !is_ignored(kind.as_raw_value()));
    let mut terminate = terminate.map(signal).transpose()?;
    Ok(async move {
        let terminated = async { terminate.as_mut()?.recv().await };
        tokio::select! {
            _ = interrupt.recv() => {}
            Some(()) = terminated => {}
        }
    })
}

#[cfg(unix)]
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn units_are_binary_however_they_are_written() {
        for (text, size) in [
            ("64", 64),
            ("100 B", 100),
            ("64k", 64 << 10),
            (" 512 Mi\n", 512 << 20),
            ("1G", 1 << 30),
            ("1.5GiB", 3 << 29),
        ] {
            assert_eq!(parse_size(text), Ok(size), "{text}");
        }
        for text in ["", "k", "63", "100.5", "100ib", "8MB", "1PiB", "-1k", "1kk"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
