//! Questions about files and file systems.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use store_core::{Error, ErrorKind, Limits, Result};

/// The limit of both formats, which is well within what either can hold.
pub(crate) const MAX_KEY_LEN: usize = 1 << 20;
const MAX_VALUE_LEN: usize = 512 << 20;

pub(crate) const LIMITS: Limits = Limits::of_lengths(MAX_KEY_LEN, MAX_VALUE_LEN);

/// Tells a file from another that took its path. It holds while the file is kept open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity(u64, u64);

impl Identity {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        Self(metadata.dev(), metadata.ino())
    }
}

pub(crate) fn io_error(action: &str, path: &Path, cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot {action} {path:?}")).with_source(cause)
}

pub(crate) fn is_gone(cause: &io::Error) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
    matches!(
        cause.kind(),
        NotFound | NotADirectory | StaleNetworkFileHandle
    )
}

pub(crate) fn gone(path: &Path) -> Error {
    let message = format!("{path:?} was removed or replaced while it was open");
    Error::new(ErrorKind::StoreReset, message)
}

/// The length of the file, if there is one. It fails if no store can be at `path`.
pub(crate) fn inspect(path: &Path) -> Result<Option<u64>> {
    let refuse = |why: String| Err(io_error("open", path, io::Error::other(why)));
    match path.metadata() {
        Ok(metadata) if metadata.is_file() => Ok(Some(metadata.len())),
        Ok(metadata) if metadata.is_dir() => refuse("it is a folder; name a file in it".into()),
        Ok(_) => refuse("it is not a regular file".into()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => match path.parent() {
            Some(folder) if !folder.is_dir() => {
                refuse(format!("the folder {folder:?} does not exist"))
            }
            _ => Ok(None),
        },
        Err(cause) => Err(io_error("open", path, cause)),
    }
}

/// The name of the file system that has or would have `path`, if other machines may write to it.
pub(crate) fn network_file_system(path: &Path) -> Option<&'static str> {
    let system = path
        .ancestors()
        .find_map(|path| rustix::fs::statfs(path).ok())?;
    #[cfg(target_os = "linux")]
    {
        // The field's type differs among platforms, and the magic numbers fit 32 bits.
        by_magic_number(system.f_type as u32)
    }
    #[cfg(not(target_os = "linux"))]
    {
        const MNT_LOCAL: u64 = 0x1000;
        (system.f_flags as u64 & MNT_LOCAL == 0).then_some("a remote mount")
    }
}

#[cfg(target_os = "linux")]
fn by_magic_number(magic: u32) -> Option<&'static str> {
    Some(match magic {
        0x6969 => "NFS",
        0x517B | 0xFF53_4D42 | 0xFE53_4D42 => "SMB",
        0x0BD0_0BD0 => "Lustre",
        0x4750_4653 => "GPFS",
        0x00C3_6400 => "CephFS",
        0x1983_0326 => "BeeGFS",
        0xAAD7_AAEA => "PanFS",
        0x1803_1977 => "WekaFS",
        0x2003_0528 => "OrangeFS",
        0x5346_414F | 0x6B41_4653 => "AFS",
        0x0116_1970 => "GFS2",
        0x7461_636F => "OCFS2",
        0x0102_1997 => "9P",
        // Some FUSE file systems are local, but sshfs, GlusterFS and object storage are not.
        0x6573_5546 => "FUSE",
        _ => return None,
    })
}
