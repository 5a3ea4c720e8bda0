//! The names of what is stored, all under `NAMESPACE/v1/`.

use store_core::Bytes;

pub(crate) struct Layout {
    stem: String,
}

impl Layout {
    pub(crate) fn new(namespace: &str) -> Self {
        Self {
            stem: format!("{namespace}/v1/"),
        }
    }

    pub(crate) fn epoch(&self) -> Bytes {
        format!("{}epoch", self.stem).into()
    }

    pub(crate) fn key(&self, key: &str) -> Bytes {
        format!("{}k/{key}", self.stem).into()
    }

    /// What a queue's items start with. The length keeps `a` from taking those of `a/b`.
    pub(crate) fn queue(&self, queue: &str) -> Bytes {
        format!("{}q/{}/{queue}/", self.stem, queue.len()).into()
    }

    /// Items sort by the revision that their pusher read, so they need no shared counter.
    pub(crate) fn item(&self, queue: &str, revision: i64) -> Bytes {
        [
            &self.queue(queue)[..],
            format!("{revision:016x}").as_bytes(),
        ]
        .concat()
        .into()
    }

    pub(crate) fn receipt(&self, lease: i64, slot: u64) -> Bytes {
        format!("{}r/{lease:x}/{slot}", self.stem).into()
    }
}
