//! Sends from files in memory. The kernel does that by reference, where from our own memory it would make
//! a copy for every client.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::net::TcpStream;

pub(super) fn copy_to_file(pieces: &[&[u8]]) -> io::Result<File> {
    let mut file = system::file_in_memory(pieces.iter().map(|piece| piece.len()).sum())?;
    pieces.iter().try_for_each(|piece| file.write_all(piece))?;
    Ok(file)
}

/// Sends some of `part`, and says how much.
pub(super) fn poll_send(
    file: &File,
    part: Range<usize>,
    socket: &TcpStream,
    cx: &mut Context<'_>,
) -> Poll<io::Result<usize>> {
    loop {
        ready!(socket.poll_write_ready(cx))?;
        let send = || system::send(file, part.clone(), socket);
        match socket.try_io(Interest::WRITABLE, send) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            sent => return Poll::Ready(sent),
        }
    }
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::fs::{MemfdFlags, memfd_create, sendfile};

    use super::{File, Range, TcpStream, io};

    pub(super) fn file_in_memory(len: usize) -> io::Result<File> {
        // Writing past this limit would end the process.
        if len as u64 > rlimit::Resource::FSIZE.get_soft()? {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(memfd_create("rankstore-value", MemfdFlags::CLOEXEC)?.into())
    }

    pub(super) fn send(file: &File, part: Range<usize>, socket: &TcpStream) -> io::Result<usize> {
        Ok(sendfile(
            socket,
            file,
            Some(&mut (part.start as u64)),
            part.len(),
        )?)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{File, Range, TcpStream, io};

    pub(super) fn file_in_memory(_: usize) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn send(_: &File, _: Range<usize>, _: &TcpStream) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
