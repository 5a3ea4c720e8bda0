//! Splits a URL into its parts. The `url` crate is no help here: it refuses a list of hosts, and
//! rewrites paths.

use super::endpoint::Endpoint;
use super::options::Options;
use super::percent::decode;
use super::secrets::{has_secret_option, is_secret};
use super::store_url::StoreUrl;
use crate::error::bad_url;
use crate::{Error, Result};

impl std::str::FromStr for StoreUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text)
    }
}

fn parse(text: &str) -> Result<StoreUrl> {
    let text = text.trim();
    let (scheme, rest) = text
        .split_once(':')
        .filter(|(scheme, rest)| is_scheme(scheme) && rest.starts_with('/'))
        .ok_or_else(|| no_scheme(text))?;
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, path) = match location.strip_prefix("//") {
        Some(tail) => tail.split_at(tail.find('/').unwrap_or(tail.len())),
        None => ("", location),
    };
    let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    // Such a URL has no path, and its token may stand without a colon.
    let takes_token = scheme.to_ascii_lowercase().rsplit('+').next() == Some("tcp");
    if takes_token && matches!(credentials, "" | ":") && authority.contains('@') {
        // An unset variable leaves this, and the server would be open.
        return Err(bad_url("the URL's token is blank"));
    }
    if ends_inside_password(authority, hosts, path, query) || (takes_token && path.contains('@')) {
        return Err(bad_url(
            "the URL has an @ out of place; write SCHEME://USER:PASSWORD@HOST, in a password / as \
             %2F and ? as %3F, and elsewhere @ as %40",
        ));
    }
    let (username, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let optional = |part: &str| (!part.is_empty()).then(|| decode(part)).transpose();
    let url = StoreUrl {
        scheme: scheme.to_ascii_lowercase(),
        username: optional(username)?,
        password: optional(password)?,
        authority: decode(hosts)?,
        path: decode(path)?.trim_end_matches('/').to_owned(),
        options: Options::parse(query)?,
        visitor: false,
        taken_prefix: None,
    };
    if has_misplaced_secret(&url, path, query) {
        return Err(bad_url(
            "an option with a secret is out of place; write SCHEME://USER:PASSWORD@HOST, with ? \
             before the first option and & before each other",
        ));
    }
    Ok(url)
}

/// Finds a secret that would be shown as part of a host, a path or another option's value.
fn has_misplaced_secret(url: &StoreUrl, typed_path: &str, typed_query: &str) -> bool {
    let typed_values = (typed_query.split('&')).filter_map(|pair| Some(pair.split_once('=')?.1));
    let mut typed = typed_values.chain([typed_path]);
    // A file's name, a namespace and a password may hold a comma or an escape with good reason.
    let values = (url.options.pairs().iter())
        .filter(|(name, _)| name != "prefix" && name != "namespace" && !is_secret(name))
        .map(|(_, value)| &**value);
    let location = [&*url.authority, &url.path].into_iter();
    let mut strict = location
        .filter(|_| !matches!(&*url.scheme, "file" | "sqlite" | "hash"))
        .chain(values);
    typed.any(|part| has_secret_option(part, &['?', '&', ';']))
        || strict.any(|part| has_secret_option(part, &['?', '&', ';', ',', ' ']))
        || (url.authority.contains('@') && url.authority.contains(':'))
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic())
        && (text.chars()).all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c))
}

/// An unescaped `/` or `?` in a password ends the authority early. The rest of the password would
/// then pass for a host, a path or an option, and be shown as one.
fn ends_inside_password(authority: &str, hosts: &str, path: &str, query: &str) -> bool {
    if authority.is_empty() {
        // With one slash too few or too many, the credentials begin the path.
        let first_part = path.split('/').find(|part| !part.is_empty());
        return first_part.is_some_and(|part| part.contains(':'))
            && [path, query].concat().contains('@');
    }
    if !authority.contains(':') {
        return false;
    }
    let at_in_name = (query.split('&')).any(|pair| {
        pair.split('=')
            .next()
            .is_some_and(|name| name.contains('@'))
    });
    let are_endpoints = |text: &str| {
        text.split(',')
            .all(|host| Endpoint::parse(host.trim(), None, "").is_ok())
    };
    // An @ in a value passes only if the hosts are sound, and none follows it.
    let at_in_value = query.rsplit_once('@').is_some_and(|(_, tail)| {
        !are_endpoints(hosts) || tail.split(['/', '?']).next().is_some_and(are_endpoints)
    });
    path.contains('@') || at_in_name || at_in_value
}

/// Any part of the text may be a password, so it is repeated only if it is a plain address or path.
fn no_scheme(text: &str) -> Error {
    if text.is_empty() {
        return bad_url("the URL is empty; write one such as tcp://HOST:PORT");
    }
    let is_endpoint = |text| Endpoint::parse(text, None, "").is_ok();
    let fix = match text.split_once(':') {
        _ if is_endpoint(text) => format!("tcp://{text}"),
        Some((scheme, rest)) if is_scheme(scheme) && is_endpoint(rest) => {
            format!("{scheme}://{rest}")
        }
        None if text.starts_with('/') && !text.contains(['?', '=', '@']) => {
            format!("file://{text}")
        }
        _ => "tcp://HOST:PORT or file:///PATH".to_owned(),
    };
    bad_url(format!(
        "the URL does not start with SCHEME://; write {fix}"
    ))
}
