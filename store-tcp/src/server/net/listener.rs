use std::io;
use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

/// A whole job connects at once. The system lowers this to its own maximum.
const BACKLOG: i32 = 65_535;

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    crate::socket_hook::note_socket(&socket);
    // A restarted job gets its port back at once. On Windows the option would share the port.
    socket.set_reuse_address(cfg!(unix))?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
