//! Tells the boot id of another container from that of an earlier boot.
//!
//! Each connection locks the byte of the write-ahead log that stands for its boot id. No lock outlasts a
//! reboot, so an id whose byte is locked is one of this boot. SQLite itself takes no locks on that file.

use std::fs::File;
use std::io;
use std::path::Path;

pub(super) struct LiveBoots {
    log: File,
    own: String,
}

impl LiveBoots {
    /// Counts `own` as live until this is dropped.
    pub(super) fn join(log: &Path, own: &str) -> io::Result<Self> {
        let log = File::open(log)?;
        lock_byte(&log, own, Action::Share)?;
        let own = own.to_owned();
        Ok(Self { log, own })
    }

    pub(super) fn contains(&self, boot: &str) -> io::Result<bool> {
        Ok(boot == self.own || lock_byte(&self.log, boot, Action::Test)?)
    }
}

enum Action {
    Share,
    Test,
}

/// Says whether the byte is locked afterwards. These locks belong to the open file, so closing another
/// descriptor in the process does not drop them.
#[cfg(target_os = "linux")]
fn lock_byte(log: &File, boot: &str, action: Action) -> io::Result<bool> {
    use nix::fcntl::{FcntlArg, fcntl};
    use nix::libc;

    // Every release must come to the same byte.
    let hash = (boot.bytes()).fold(0_u32, |hash, byte| {
        hash.wrapping_mul(31).wrapping_add(byte.into())
    });
    let of_type = |kind| libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: (hash & 0x7fff_ffff) as _,
        l_len: 1,
        l_pid: 0,
    };
    let mut lock = of_type(match action {
        Action::Share => libc::F_RDLCK,
        Action::Test => libc::F_WRLCK,
    });
    match action {
        Action::Share => fcntl(log, FcntlArg::F_OFD_SETLK(&lock))?,
        Action::Test => fcntl(log, FcntlArg::F_OFD_GETLK(&mut lock))?,
    };
    Ok(libc::c_int::from(lock.l_type) != libc::F_UNLCK)
}

#[cfg(not(target_os = "linux"))]
fn lock_byte(_: &File, _: &str, _: Action) -> io::Result<bool> {
    Err(io::ErrorKind::Unsupported.into())
}
