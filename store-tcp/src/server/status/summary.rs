//! Makes many keys, and many waiters, short enough to read.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use crate::status::{Clients, Host, Ranks, Waiters};
use store_core::text::{ListStyle, format_runs, runs};
use store_proto::names::shown;
use store_proto::native::Label;

const WAITING_HOSTS_SHOWN: usize = 5;
const RUNS_IN_A_PATTERN: usize = 8;

/// Runs of digits, and the runs between them.
fn pieces(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.chunk_by(|byte, next| byte.is_ascii_digit() == next.is_ascii_digit())
}

/// What keys have in common that differ only in their numbers.
pub(super) fn shape(key: &[u8]) -> Vec<u8> {
    let blanked = pieces(key).map(|piece| {
        if piece[0].is_ascii_digit() {
            b"0"
        } else {
            piece
        }
    });
    Vec::from_iter(blanked).concat()
}

/// Keys of one shape, as in `address/{3,8-15}`. If several numbers vary, each is `{*}`.
pub(super) fn pattern(keys: &[&[u8]]) -> String {
    let Some((first, others)) = keys.split_first() else {
        return String::new();
    };
    let mut parts = Vec::from_iter(pieces(first).map(Some));
    for key in others {
        for (part, piece) in parts.iter_mut().zip(pieces(key)) {
            part.take_if(|part| *part != piece);
        }
    }
    let only_one_varies = parts.iter().filter(|part| part.is_none()).count() == 1;
    let spell = |(index, part): (usize, &Option<&[u8]>)| {
        let number = |key: &&[u8]| str::from_utf8(pieces(key).nth(index)?).ok()?.parse().ok();
        match part {
            Some(constant) => constant.to_vec(),
            None => match only_one_varies
                .then(|| keys.iter().map(number).collect::<Option<Vec<_>>>())
                .flatten()
            {
                Some(numbers) => format!(
                    "{{{}}}",
                    format_runs(&runs(numbers), ListStyle::Compact, RUNS_IN_A_PATTERN)
                )
                .into_bytes(),
                None => b"{*}".to_vec(),
            },
        }
    };
    shown(&Vec::from_iter(parts.iter().enumerate().map(spell)).concat())
}

fn ranks(ranks: impl Iterator<Item = u64>) -> Ranks {
    let runs = runs(ranks);
    Ranks {
        text: (!runs.is_empty()).then(|| format_runs(&runs, ListStyle::Compact, usize::MAX)),
        rank_ranges: runs.into_iter().map(|run| run.into_inner()).collect(),
    }
}

/// Some clients, by their hosts.
#[derive(Default)]
pub(super) struct ClientStats<'a> {
    pub(super) clients: u64,
    pub(super) longest_wait: Duration,
    hosts: HashMap<(Option<&'a str>, IpAddr), HostStats>,
}

#[derive(Default)]
struct HostStats {
    clients: u64,
    ranks: Vec<u64>,
    pid: Option<u32>,
}

impl<'a> ClientStats<'a> {
    pub(super) fn add(&mut self, address: IpAddr, label: Option<&'a Label>) {
        self.clients += 1;
        let name = label
            .map(|label| &*label.host)
            .filter(|name| !name.is_empty());
        let host = self
            .hosts
            .entry((name, address.to_canonical()))
            .or_default();
        host.clients += 1;
        host.ranks
            .extend(label.and_then(|label| label.rank).map(u64::from));
        host.pid = label.map(|label| label.pid).filter(|_| host.clients == 1);
    }

    /// With the busiest hosts.
    pub(super) fn clients(&self, hosts_shown: usize) -> Clients {
        let mut hosts = Vec::from_iter(&self.hosts);
        hosts.sort_by_cached_key(|(key, host)| {
            (Reverse(host.clients), host.ranks.iter().min(), **key)
        });
        let all_ranks = hosts.iter().flat_map(|(_, host)| &host.ranks);
        let shown = hosts
            .iter()
            .take(hosts_shown)
            .map(|((name, address), host)| Host {
                address: address.to_string(),
                name: name.map(str::to_owned),
                clients: host.clients,
                ranks: ranks(host.ranks.iter().copied()),
                pid: host.pid,
            });
        Clients {
            clients: self.clients,
            ranks: ranks(all_ranks.copied()),
            host_count: hosts.len() as u64,
            hosts: shown.collect(),
        }
    }

    pub(super) fn waiters(&self) -> Waiters {
        Waiters {
            who: self.clients(WAITING_HOSTS_SHOWN),
            longest_wait_seconds: self.longest_wait.as_millis() as f64 / 1000.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_of_one_shape_make_one_pattern() {
        for (keys, expected) in [
            ("/pg/0/5", "pg/0/5"),
            ("/pg/0/10 /pg/0/3 /pg/0/9 /pg/0/8", "pg/0/{3,8-10}"),
            ("/1/a2 /3/a4", "{*}/a{*}"),
            ("/1 /99999999999999999999999", "{*}"),
            (
                "0 2 4 6 8 10 12 14 16 18",
                "{0,2,4,6,8,10,12,14 and 2 more}",
            ),
        ] {
            let keys = Vec::from_iter(keys.split(' ').map(str::as_bytes));
            assert!(keys.iter().all(|key| shape(key) == shape(keys[0])));
            assert_eq!(pattern(&keys), expected);
        }
    }
}
