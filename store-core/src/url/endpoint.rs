use std::fmt;
use std::net::Ipv6Addr;

use crate::Result;
use crate::error::bad_url;
use crate::text::shown_address;

/// One host and port of a URL. It displays as `host:port`, with an IPv6 address in brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    host: String,
    port: u16,
}

impl Endpoint {
    /// For a host that a server names, and so is in no URL.
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        let host = host.into();
        Self { host, port }
    }

    /// A name or an IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    pub(super) fn parse(text: &str, default_port: Option<u16>, scheme: &str) -> Result<Self> {
        let (host, port) = split(text, scheme)?;
        if host.is_empty() {
            return Err(bad_url(format!(
                "a host is missing; write {scheme}://HOST:PORT"
            )));
        }
        let port = match (port, default_port) {
            (None, Some(port)) => port,
            (None, None) => {
                return Err(bad_url(format!(
                    "the port is missing; write {scheme}://{text}:PORT"
                )));
            }
            // Not quoted: in `user:password` without a host, it is the password.
            (Some(port), _) => port.parse().map_err(|_| {
                bad_url(format!(
                    "the port of {host:?} is not a number from 0 to 65535"
                ))
            })?,
        };
        let host = host.to_owned();
        Ok(Self { host, port })
    }
}

fn split<'a>(text: &'a str, scheme: &str) -> Result<(&'a str, Option<&'a str>)> {
    if let Some(bracketed) = text.strip_prefix('[') {
        return match bracketed.split_once(']') {
            Some((host, "")) if is_ipv6(host) => Ok((host, None)),
            Some((host, tail)) if is_ipv6(host) && tail.starts_with(':') => {
                Ok((host, Some(&tail[1..])))
            }
            _ => Err(bad_url(format!(
                "{:?} is no IPv6 address and port; write one as {scheme}://[::1]:PORT",
                shown_address(text)
            ))),
        };
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) => (host, Some(port)),
        None => (text, None),
    };
    if host.contains(':') {
        let fix = match port {
            Some(port) if is_ipv6(host) => format!("[{host}]:{port}"),
            _ if is_ipv6(text) => format!("[{text}]:PORT"),
            _ => "[ADDRESS]:PORT".to_owned(),
        };
        return Err(bad_url(format!(
            "a host with colons must be an IPv6 address in brackets; write {scheme}://{fix}"
        )));
    }
    if !(host.chars()).all(|c| c.is_alphanumeric() || "-._".contains(c)) {
        return Err(bad_url(format!(
            "{:?} is not a host name or address; write {scheme}://HOST:PORT?OPTION=VALUE",
            shown_address(host)
        )));
    }
    Ok((host, port))
}

fn is_ipv6(text: &str) -> bool {
    let without_zone = text.split('%').next().unwrap_or_default();
    without_zone.parse::<Ipv6Addr>().is_ok()
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}
