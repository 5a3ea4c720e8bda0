use std::path::PathBuf;

/// A program that tests run against, which `scripts/test` installs.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    /// Python with a current PyTorch.
    Torch,
    /// Python with PyTorch 2.3, the oldest that is supported.
    OldTorch,
}

impl Peer {
    /// Where the program is, or the reason to skip what needs it. Under `scripts/test`, which sets
    /// `RANKSTORE_TEST_REQUIRE_PEERS`, a missing one is a failure.
    pub fn locate(self) -> Result<PathBuf, String> {
        let (what, variable) = match self {
            Self::Torch => ("PyTorch", "RANKSTORE_TEST_PYTHON"),
            Self::OldTorch => ("PyTorch 2.3", "RANKSTORE_TEST_OLD_PYTHON"),
        };
        if let Some(path) = std::env::var_os(variable) {
            return Ok(path.into());
        }
        let reason = format!("needs {what}: run scripts/test, or set {variable}");
        let is_required = std::env::var_os("RANKSTORE_TEST_REQUIRE_PEERS").is_some();
        assert!(!is_required, "{reason}");
        Err(reason)
    }
}
