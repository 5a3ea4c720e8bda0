use std::io;
use std::net::ToSocketAddrs;

use crate::{Error, ErrorKind, Server};

use super::args::Serve;
use super::exit::{Answer, Failure};
use super::output;

pub async fn run(serve: Serve) -> Result<Answer, Failure> {
    let listen = serve.listen.trim();
    if listen.contains('@') {
        return Err(Error::new(ErrorKind::BadUrl, "--listen takes no user or password").into());
    }
    let address = listen.strip_prefix("tcp://").unwrap_or(listen);
    let addresses = address
        .trim_end_matches('/')
        .to_socket_addrs()
        .map_err(|cause| {
            let message = format!(
                "cannot listen on {listen:?}; write HOST:PORT, such as 0.0.0.0:29500 or [::]:29500"
            );
            Error::new(ErrorKind::BadUrl, message).with_source(cause)
        })?;
    let mut builder = Server::builder();
    if let Some(size) = serve.max_value_size {
        builder = builder.max_value_len(size);
    }

    // Before the line is printed, so that whoever has read it may send a signal.
    let stop = stop_signal().map_err(|cause| Failure::io("cannot handle signals", cause))?;
    let server = builder.bind(addresses.as_slice())?;
    output::line(format_args!("listening on {}", server.url()))?;
    stop.await;
    server.shutdown().await;
    Ok(Answer::Yes)
}

#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
