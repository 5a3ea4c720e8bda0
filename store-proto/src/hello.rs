//! The description of a server, which the protocol itself does not give.
//!
//! It is the value of [`HELLO_KEY`], one line of text:
//!
//! ```text
//! rankstore/1 epoch=00c0ffee00c0ffee dialect=libuv opcodes=7ffff key_len=8192 value_len=8388608 keys=131072
//! ```
//!
//! Readers ignore fields that they do not know, and a missing limit means none. Our server adds
//! `native`, which has a bit for each operation of the native protocol.

use std::fmt;

use super::c10d::Opcode;
use super::limits::WireLimits;
use super::native::Op;

/// The key whose value is the hello. It has no leading slash, so no caller's key can reach it.
pub const HELLO_KEY: &[u8] = b"rankstore/hello";

const VERSION: &str = "rankstore/1";

/// Whose server it is. Each has its own traps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Ours. It has only the traps of the protocol itself.
    Rankstore,
    /// PyTorch's server since 2.4.
    Libuv,
    /// PyTorch's server before that, or with `use_libuv=False`.
    Legacy,
}

impl Dialect {
    fn name(self) -> &'static str {
        match self {
            Self::Rankstore => "rankstore",
            Self::Libuv => "libuv",
            Self::Legacy => "legacy",
        }
    }
}

/// One bit for each opcode that a server knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpcodeSet(u64);

impl OpcodeSet {
    /// What our server knows.
    pub(crate) const ALL: Self = Self((1 << Opcode::ALL.len()) - 1);
    /// What every server since PyTorch 2.3 knows.
    pub const BASE: Self = Self((1 << Opcode::Ping as u8) - 1);

    /// Whether the server knows `opcode`.
    pub fn contains(self, opcode: Opcode) -> bool {
        self.0 & (1 << opcode as u8) != 0
    }

    /// Takes an opcode out.
    pub fn remove(&mut self, opcode: Opcode) {
        self.0 &= !(1 << opcode as u8);
    }

    /// Puts an opcode in.
    pub fn insert(&mut self, opcode: Opcode) {
        self.0 |= 1 << opcode as u8;
    }
}

/// What a server is, and what it can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// Differs from one life of a server to the next.
    pub epoch: u64,
    /// Whose server it is.
    pub dialect: Dialect,
    /// What it knows of PyTorch's protocol.
    pub opcodes: OpcodeSet,
    /// The sizes that it takes.
    pub limits: WireLimits,
    /// One bit for each [`Op`] that it knows.
    pub native: u64,
}

impl Hello {
    /// That of our server, with all that it can do.
    pub fn ours(epoch: u64, limits: WireLimits) -> Self {
        Self {
            epoch,
            dialect: Dialect::Rankstore,
            opcodes: OpcodeSet::ALL,
            limits,
            native: Op::ALL,
        }
    }

    /// Whether the server has this operation of the native protocol.
    pub fn knows_native(&self, op: Op) -> bool {
        self.native & (1 << op as u8) != 0
    }

    /// Whether the hello is a key that a client stored, and that the server so counts among the others.
    pub fn is_stored(&self) -> bool {
        self.native == 0
    }

    /// Reads the value of [`HELLO_KEY`].
    pub fn parse(value: &[u8]) -> Option<Self> {
        let fields = str::from_utf8(value).ok()?.strip_prefix(VERSION)?;
        let field = |name: &str| {
            let mut fields = fields.strip_prefix(' ')?.split(' ');
            fields.find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
        };
        let hex = |name| u64::from_str_radix(field(name)?, 16).ok();
        let limit = |name| field(name).map_or(Some(usize::MAX), |limit| limit.parse().ok());
        let dialects = [Dialect::Rankstore, Dialect::Libuv, Dialect::Legacy];
        let is_named = |dialect: &Dialect| Some(dialect.name()) == field("dialect");
        Some(Self {
            epoch: hex("epoch")?,
            dialect: dialects.into_iter().find(is_named)?,
            opcodes: OpcodeSet(hex("opcodes")?),
            native: hex("native").unwrap_or(0),
            limits: WireLimits {
                key_len: limit("key_len")?,
                value_len: limit("value_len")?,
                keys: limit("keys")?,
                request_len: limit("request_len")?,
            },
        })
    }
}

impl fmt::Display for Hello {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (epoch, dialect, opcodes) = (self.epoch, self.dialect.name(), self.opcodes.0);
        write!(
            f,
            "{VERSION} epoch={epoch:016x} dialect={dialect} opcodes={opcodes:x}"
        )?;
        let limits = [
            ("key_len", self.limits.key_len),
            ("value_len", self.limits.value_len),
            ("keys", self.limits.keys),
            ("request_len", self.limits.request_len),
        ];
        let mut limits = limits.iter().filter(|(_, limit)| *limit != usize::MAX);
        limits.try_for_each(|(name, limit)| write!(f, " {name}={limit}"))?;
        match self.native {
            0 => Ok(()),
            native => write!(f, " native={native:x}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_reads_and_writes_as_documented() {
        let text = "rankstore/1 epoch=00000000000000ff dialect=libuv opcodes=1fff \
                    key_len=8192 value_len=8388608 keys=131072";
        let hello = Hello {
            epoch: 255,
            dialect: Dialect::Libuv,
            opcodes: OpcodeSet::BASE,
            limits: WireLimits::PYTORCH,
            native: 0,
        };
        assert_eq!(hello.to_string(), text);
        assert_eq!(
            Hello::parse(format!("{text} new=1").as_bytes()),
            Some(hello)
        );
        assert_eq!(Hello::parse(text.replace("/1", "/10").as_bytes()), None);
    }
}
