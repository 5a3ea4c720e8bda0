use std::path::PathBuf;

use conformance_tests::Suite;

/// A program that tests run against, which `scripts/test --full` installs.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    /// Python with a current PyTorch.
    Torch,
    /// Python with PyTorch 2.3, the oldest that is supported.
    OldTorch,
    /// Python with PyTorch 2.16 or later, which has TLS.
    TlsTorch,
    /// Python with a current PyTorch, torchdata and the training frameworks.
    Frameworks,
    /// `redis-server`, 7 or later, with TLS.
    Redis,
    /// `redis-server` 6, the oldest that is supported.
    Redis6,
    /// `etcd`, with `etcdctl` beside it.
    Etcd,
    /// `etcd` 3.5, with `etcdctl` beside it.
    Etcd35,
    /// `unshare`, on a system that lets a user have mounts of their own. That cannot be installed, so
    /// its absence is always a skip.
    Unshare,
}

impl Peer {
    /// What gives [`Unshare`](Self::Unshare)'s command its own mounts.
    pub const UNSHARE_FLAGS: [&str; 2] = ["--map-root-user", "--mount"];

    /// Where the program is, or the reason to skip what needs it. Under `scripts/test`, which sets
    /// `RANKSTORE_TEST_REQUIRE_PEERS`, a missing one is a failure, unless its variable is empty.
    pub fn locate(self) -> Result<PathBuf, String> {
        let (what, variable) = match self {
            Self::Torch => ("PyTorch", "RANKSTORE_TEST_PYTHON"),
            Self::OldTorch => ("PyTorch 2.3", "RANKSTORE_TEST_OLD_PYTHON"),
            Self::TlsTorch => ("PyTorch 2.16", "RANKSTORE_TEST_TLS_PYTHON"),
            Self::Frameworks => ("the training frameworks", "RANKSTORE_TEST_FRAMEWORKS"),
            Self::Redis => ("Redis", "RANKSTORE_TEST_REDIS"),
            Self::Redis6 => ("Redis 6", "RANKSTORE_TEST_REDIS_6"),
            Self::Etcd => ("etcd", "RANKSTORE_TEST_ETCD"),
            Self::Etcd35 => ("etcd 3.5", "RANKSTORE_TEST_ETCD_3_5"),
            Self::Unshare => return locate_unshare(),
        };
        match std::env::var_os(variable) {
            Some(path) if path.is_empty() => {
                return Err(format!("needs {what}, and {variable} is empty"));
            }
            Some(path) => return Ok(path.into()),
            None => {}
        }
        let reason = format!("needs {what}: run scripts/test --full, or set {variable}");
        let is_required = std::env::var_os("RANKSTORE_TEST_REQUIRE_PEERS").is_some();
        assert!(!is_required, "{reason}");
        Err(reason)
    }

    /// The suite that `build` makes from the program's path, skipped if there is none.
    pub fn suite(self, build: impl FnOnce(PathBuf) -> Suite) -> Suite {
        match self.locate() {
            Ok(program) => build(program),
            Err(reason) => build(PathBuf::new()).skipped(&reason),
        }
    }
}

fn locate_unshare() -> Result<PathBuf, String> {
    let mut trial = std::process::Command::new("unshare");
    match trial.args(Peer::UNSHARE_FLAGS).arg("true").output() {
        Ok(output) if output.status.success() => Ok("unshare".into()),
        _ => Err("needs Linux's user and mount namespaces, and unshare".into()),
    }
}
