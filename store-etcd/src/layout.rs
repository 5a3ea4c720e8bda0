//! The names of what is stored, all under `NAMESPACE/v1/`.

use store_core::Bytes;
use store_core::backend::nonce;

const POSITION_LEN: usize = 16;
/// Longer names share a turn, so that it fits a request beside the largest key and value.
const TURN_NAME_LEN: usize = 256;

#[derive(Clone)]
pub(crate) struct Layout {
    key_prefix: String,
}

impl Layout {
    pub(crate) fn new(namespace: &str) -> Self {
        Self {
            key_prefix: format!("{namespace}/v1/"),
        }
    }

    pub(crate) fn epoch(&self) -> Bytes {
        format!("{}epoch", self.key_prefix).into()
    }

    pub(crate) fn key(&self, key: &str) -> Bytes {
        format!("{}k/{key}", self.key_prefix).into()
    }

    pub(crate) fn lease(&self, name: &str) -> Bytes {
        format!("{}l/{name}", self.key_prefix).into()
    }

    /// What a queue's items start with. The length keeps `a` from taking those of `a/b`.
    pub(crate) fn queue(&self, queue: &str) -> Bytes {
        format!("{}q/{}/{queue}/", self.key_prefix, queue.len()).into()
    }

    /// What all items start with.
    pub(crate) fn items(&self) -> Bytes {
        format!("{}q/", self.key_prefix).into()
    }

    /// What items start with if the name of their queue has `len` bytes and starts with `prefix`.
    pub(crate) fn queues(&self, len: usize, prefix: &str) -> Bytes {
        format!("{}q/{len}/{prefix}", self.key_prefix).into()
    }

    pub(crate) fn queue_name_len(&self, item: &[u8]) -> Option<usize> {
        let rest = str::from_utf8(item.strip_prefix(&self.items()[..])?).ok()?;
        let len = rest.split_once('/')?.0.parse().ok()?;
        item.starts_with(&self.queues(len, "")).then_some(len)
    }

    /// Items sort by the revision that their pusher read, so they need no shared counter.
    pub(crate) fn item(&self, queue: &str, revision: i64) -> Bytes {
        [
            &self.queue(queue)[..],
            format!("{revision:0POSITION_LEN$x}").as_bytes(),
        ]
        .concat()
        .into()
    }

    pub(crate) fn position(item: &[u8]) -> Option<i64> {
        let digits = str::from_utf8(item.last_chunk::<POSITION_LEN>()?).ok()?;
        i64::from_str_radix(digits, 16).ok()
    }

    /// What the places of a queue's takers start with.
    pub(crate) fn line(&self, queue: &str) -> Bytes {
        format!("{}w/{}/{queue}/", self.key_prefix, queue.len()).into()
    }

    /// A new place. Later ones sort first, since etcd can cheaply read only upwards from a key.
    pub(crate) fn place(&self, queue: &str, revision: i64) -> Bytes {
        let name = format!("{:016x}{:.16}", i64::MAX.saturating_sub(revision), nonce());
        [&self.line(queue)[..], name.as_bytes()].concat().into()
    }

    /// Says which of the calls that race to do `action` to a key or queue goes next.
    pub(crate) fn turn(&self, action: &str, name: &str) -> Bytes {
        let name = &name.as_bytes()[..name.len().min(TURN_NAME_LEN)];
        let key_prefix = format!("{}t/{action}/", self.key_prefix);
        [key_prefix.as_bytes(), name].concat().into()
    }

    pub(crate) fn receipt(&self, lease: i64, slot: u64) -> Bytes {
        format!("{}r/{lease:x}/{slot}", self.key_prefix).into()
    }
}
