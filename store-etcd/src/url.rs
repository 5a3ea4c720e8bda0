//! Recognises endpoints that are written as for `etcdctl`, each with a scheme of its own.

use store_core::backend::bad_url;
use store_core::{Result, StoreUrl};

/// Fails with the right URL for one such as `etcd://http://HOST:2379`, whose path is `//HOST:2379`.
pub(crate) fn reject_inner_schemes(url: &StoreUrl) -> Result<()> {
    let written = [url.authority(), url.path()].concat().to_ascii_lowercase();
    let uses_tls = written.contains("https://");
    if !uses_tls && !written.contains("http://") {
        return Ok(());
    }
    let hosts = written.replace("https://", "").replace("http://", "");
    let hosts = hosts
        .split(',')
        .map(|host| host.trim().trim_end_matches('/'));
    let mut right = url.clone().with_authority(Vec::from_iter(hosts).join(","));
    // What is no list of hosts may hold a password.
    let hosts = match right.endpoints(Some(2379)) {
        Ok(_) => right.authority().to_owned(),
        Err(_) => "HOST:PORT".to_owned(),
    };
    if let Some(prefix) = url.prefix() {
        right = right.with_option("prefix", prefix);
    }
    if uses_tls {
        right = right.with_option("tls", true);
    }
    let login = (url.username().or(url.password())).map_or("", |_| "USER:PASSWORD@");
    let shown = right.to_string();
    let options = shown.find('?').map_or("", |start| &shown[start..]);
    Err(bad_url(format!(
        "a host takes no http:// or https://; write etcd://{login}{hosts}{options}"
    )))
}
