//! What the demo's client and server say to each other.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Each has one reply, of the type in its comment.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// `String`: an id that is new each time the server starts.
    Epoch,
    /// `Vec<Option<Vec<u8>>>`
    Read(Vec<String>),
    /// `Vec<bool>`
    Presence(Vec<String>),
    /// `bool`: whether all the keys came within a second.
    Wait(Vec<String>),
    /// `()`
    Write(Vec<(String, Vec<u8>)>),
    /// `Option<i64>`: the sum, if it could be made.
    Add(String, i64),
    /// `Option<Vec<u8>>`: the value afterwards.
    CompareSet(String, Vec<u8>, Vec<u8>),
    /// `bool`: whether the key existed.
    Delete(String),
    /// `bool`: whether the key exists.
    Expire(String, Duration),
}

pub async fn send(stream: &mut TcpStream, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let len = u32::try_from(body.len()).map_err(io::Error::other)?;
    stream.set_nodelay(true)?;
    stream
        .write_all(&[&len.to_be_bytes(), &body[..]].concat())
        .await
}

pub async fn receive<T: DeserializeOwned>(stream: &mut TcpStream) -> io::Result<T> {
    let (len, mut body) = (stream.read_u32().await?, Vec::new());
    stream.take(len.into()).read_to_end(&mut body).await?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

#[allow(dead_code)] // The server's own program has no use for it.
pub async fn ask<T: DeserializeOwned>(stream: &mut TcpStream, request: &Request) -> io::Result<T> {
    send(stream, request).await?;
    receive(stream).await
}
