//! A client that sends exactly the bytes that it is told to.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use store_tcp::Server;
use test_support::PATIENCE;

pub const VALIDATE: &[u8] = b"\x00\xce\xf7\x85\x3c";

pub fn field(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

/// A request whose fields are all byte strings.
pub fn request(opcode: u8, fields: &[&[u8]]) -> Vec<u8> {
    let fields = fields.iter().flat_map(|bytes| field(bytes));
    std::iter::once(opcode).chain(fields).collect()
}

pub struct Raw(pub TcpStream);

impl Raw {
    pub fn connect(server: &Server) -> Self {
        let stream = TcpStream::connect(server.local_addr()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    pub fn validated(server: &Server) -> Self {
        let mut raw = Self::connect(server);
        raw.send(VALIDATE);
        raw
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn receive(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn receive_field(&mut self) -> Vec<u8> {
        let len = u64::from_le_bytes(self.receive(8).try_into().unwrap());
        self.receive(len as usize)
    }

    /// Returns once the server has dealt with all that was sent before, on any connection. It has
    /// one thread, so each round trip here is at least one turn of its loop.
    pub fn let_server_catch_up(&mut self) {
        for _ in 0..8 {
            self.send(b"\x0dping");
            assert_eq!(self.receive(4), b"ping");
        }
    }

    pub fn is_closed(&mut self) -> bool {
        match self.0.read(&mut [0]) {
            Ok(len) => len == 0,
            Err(error) => error.kind() == ErrorKind::ConnectionReset,
        }
    }

    pub fn is_open_and_silent(&mut self) -> bool {
        self.0.set_nonblocking(true).unwrap();
        let peeked = self.0.peek(&mut [0]);
        self.0.set_nonblocking(false).unwrap();
        peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}
