use crate::{Command, Page};

use super::constants::{MAGIC, SWITCH, TLS_HANDSHAKE};
use super::request::{Opcode, Request};
use crate::fields::Fields;
use crate::limits::WireLimits;

/// Why the bytes of a connection are no request that the server takes.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)] // The messages explain them.
pub enum DecodeError {
    #[error("it began a TLS handshake, but this server speaks plain TCP")]
    Tls,
    #[error("it sent text, such as an HTTP request, but this port speaks the TCPStore protocol")]
    Text,
    #[error("it did not begin with the TCPStore handshake of PyTorch 2.3 and later")]
    NoHandshake,
    #[error("it repeated the handshake")]
    SecondHandshake,
    #[error("it sent the unknown opcode {0:#04x}")]
    UnknownOpcode(u8),
    #[error("it announced {size} {what}, past the limit of {limit}")]
    TooLarge {
        what: &'static str,
        size: u64,
        limit: usize,
    },
}

enum Stop {
    Incomplete,
    Invalid(DecodeError),
}

impl From<DecodeError> for Stop {
    fn from(error: DecodeError) -> Self {
        Self::Invalid(error)
    }
}

/// Finds the requests in one connection's bytes. It copies and allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    validated: bool,
    /// How far a list that is still arriving has been checked, so that it is read once and not
    /// once for each piece.
    checked: Option<ListProgress>,
}

#[derive(Debug)]
struct ListProgress {
    items: usize,
    offset: usize,
}

impl Decoder {
    pub(crate) fn is_handshake_done(&self) -> bool {
        self.validated
    }

    /// The request at the start of `input` and its length, or `None` if more bytes are needed. After
    /// `None`, the next call must be given the same bytes again, and more.
    pub(crate) fn decode<'a>(
        &mut self,
        input: &'a [u8],
        limits: &WireLimits,
    ) -> Result<Option<(Request<'a>, usize)>, DecodeError> {
        let mut cursor = Cursor {
            input,
            offset: 0,
            limits,
        };
        let request = if self.validated {
            self.request(&mut cursor)
        } else {
            self.handshake(&mut cursor)
        };
        match request {
            Ok(request) => Ok(Some((request, cursor.offset))),
            Err(Stop::Incomplete) => Ok(None),
            Err(Stop::Invalid(error)) => Err(error),
        }
    }

    fn handshake<'a>(&mut self, cursor: &mut Cursor<'a, '_>) -> Result<Request<'a>, Stop> {
        match cursor.array()? {
            [TLS_HANDSHAKE] => Err(DecodeError::Tls.into()),
            [b'A'..=b'Z' | b'a'..=b'z'] => Err(DecodeError::Text.into()),
            [0] if cursor.array()? == MAGIC.to_le_bytes() => {
                self.validated = true;
                Ok(Request::Validate)
            }
            _ => Err(DecodeError::NoHandshake.into()),
        }
    }

    fn request<'a>(&mut self, cursor: &mut Cursor<'a, '_>) -> Result<Request<'a>, Stop> {
        let [byte] = cursor.array()?;
        let opcode = match Opcode::from_byte(byte) {
            Some(opcode) => opcode,
            None if byte == SWITCH => return Ok(Request::Switch),
            None => return Err(DecodeError::UnknownOpcode(byte).into()),
        };
        let (key_len, value_len) = (cursor.limits.key_len, cursor.limits.value_len);
        Ok(Request::Command(match opcode {
            Opcode::Validate => return Err(DecodeError::SecondHandshake.into()),
            Opcode::CancelWait => return Ok(Request::CancelWait),
            Opcode::Ping => return Ok(Request::Ping(cursor.array()?)),
            Opcode::Set => Command::Set(cursor.one_item(Cursor::pair)?),
            Opcode::CompareSet => {
                Command::CompareSet(cursor.key()?, cursor.value()?, cursor.value()?)
            }
            Opcode::Get => Command::Get(cursor.one_item(Cursor::key)?),
            Opcode::Add => Command::Add(cursor.key()?, cursor.integer()?),
            Opcode::Check => Command::Check(self.list(cursor, [key_len], Cursor::key)?),
            Opcode::Wait => Command::Wait(self.list(cursor, [key_len], Cursor::key)?),
            Opcode::GetNumKeys => Command::Count,
            Opcode::DeleteKey => Command::Delete(cursor.key()?),
            Opcode::Append => Command::Append(cursor.key()?, cursor.value()?),
            Opcode::MultiGet => Command::Get(self.list(cursor, [key_len], Cursor::key)?),
            Opcode::MultiSet => {
                Command::Set(self.list(cursor, [key_len, value_len], Cursor::pair)?)
            }
            Opcode::QueuePush => Command::Push(cursor.key()?, cursor.value()?),
            Opcode::QueuePop => Command::Pop(cursor.key()?),
            Opcode::QueueLen => Command::QueueLen(cursor.key()?),
            Opcode::ListKeys => Command::List(Page::whole(&[])),
            Opcode::Barrier => Command::Barrier(cursor.key()?, cursor.integer()?),
        }))
    }

    /// `item` reads one item, whose fields may be as long as `max_lens`.
    fn list<'a, 'l, const FIELDS: usize>(
        &mut self,
        cursor: &mut Cursor<'a, 'l>,
        max_lens: [usize; FIELDS],
        item: impl Fn(&mut Cursor<'a, 'l>) -> Result<&'a [u8], Stop>,
    ) -> Result<Fields<'a>, Stop> {
        let count = cursor.size("keys in one request", cursor.limits.keys)?;
        let start = cursor.offset;
        let mut items = 0;
        if let Some(checked) = self.checked.take() {
            (items, cursor.offset) = (checked.items, checked.offset);
        }
        items += cursor.skip_valid_items(count - items, max_lens);
        // Only to learn what is wrong with the next one.
        for items in items..count {
            let offset = cursor.offset;
            if let Err(stop) = item(cursor) {
                self.checked = Some(ListProgress { items, offset });
                return Err(stop);
            }
        }
        Ok(Fields(&cursor.input[start..cursor.offset]))
    }
}

struct Cursor<'a, 'l> {
    input: &'a [u8],
    offset: usize,
    limits: &'l WireLimits,
}

impl<'a> Cursor<'a, '_> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Stop> {
        let (size, limit) = (self.offset.saturating_add(len), self.limits.request_len);
        if size > limit {
            let (what, size) = ("bytes in one request", size as u64);
            return Err(DecodeError::TooLarge { what, size, limit }.into());
        }
        let rest = self.input.get(self.offset..).ok_or(Stop::Incomplete)?;
        let taken = rest.get(..len).ok_or(Stop::Incomplete)?;
        self.offset += len;
        Ok(taken)
    }

    /// Passes up to `count` items that are whole and within the limits, and says how many.
    fn skip_valid_items<const FIELDS: usize>(
        &mut self,
        count: usize,
        max_lens: [usize; FIELDS],
    ) -> usize {
        let end = self.input.len().min(self.limits.request_len);
        let mut rest = Fields(self.input.get(self.offset..end).unwrap_or_default());
        let mut skipped = 0;
        while skipped < count
            && (max_lens.iter()).all(|max| rest.next().is_some_and(|field| field.len() <= *max))
        {
            (skipped, self.offset) = (skipped + 1, end - rest.0.len());
        }
        skipped
    }

    /// Reads an item as a list of one.
    fn one_item(
        &mut self,
        item: impl Fn(&mut Self) -> Result<&'a [u8], Stop>,
    ) -> Result<Fields<'a>, Stop> {
        let start = self.offset;
        item(self)?;
        Ok(Fields(&self.input[start..self.offset]))
    }

    fn pair(&mut self) -> Result<&'a [u8], Stop> {
        self.key()?;
        self.value()
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Stop> {
        self.take(N)?.try_into().map_err(|_| Stop::Incomplete)
    }

    fn integer(&mut self) -> Result<i64, Stop> {
        self.array().map(i64::from_le_bytes)
    }

    fn size(&mut self, what: &'static str, limit: usize) -> Result<usize, Stop> {
        let size = u64::from_le_bytes(self.array()?);
        let within = usize::try_from(size).ok().filter(|size| *size <= limit);
        within.ok_or_else(|| DecodeError::TooLarge { what, size, limit }.into())
    }

    fn key(&mut self) -> Result<&'a [u8], Stop> {
        let len = self.size("bytes in a key", self.limits.key_len)?;
        self.take(len)
    }

    fn value(&mut self) -> Result<&'a [u8], Stop> {
        let len = self.size("bytes in a value", self.limits.value_len)?;
        self.take(len)
    }
}
