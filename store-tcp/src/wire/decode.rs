use super::{Fields, MAGIC, Opcode, Request, TLS_HANDSHAKE, WireLimits};

/// Why the bytes of a connection are no request that the server takes.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum DecodeError {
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
    checked: Option<Checkpoint>,
}

#[derive(Debug)]
struct Checkpoint {
    items: usize,
    offset: usize,
}

impl Decoder {
    pub(crate) fn has_shaken_hands(&self) -> bool {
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
        let opcode = Opcode::from_byte(byte).ok_or(DecodeError::UnknownOpcode(byte))?;
        Ok(match opcode {
            Opcode::Validate => return Err(DecodeError::SecondHandshake.into()),
            Opcode::Set => Request::Set(cursor.key()?, cursor.value()?),
            Opcode::CompareSet => Request::CompareSet {
                key: cursor.key()?,
                expected: cursor.value()?,
                desired: cursor.value()?,
            },
            Opcode::Get => Request::Get(cursor.key()?),
            Opcode::Add => Request::Add(cursor.key()?, cursor.integer()?),
            Opcode::Check => {
                Request::Check(self.list(cursor, [cursor.limits.key_len], Cursor::key)?)
            }
            Opcode::Wait => {
                Request::Wait(self.list(cursor, [cursor.limits.key_len], Cursor::key)?)
            }
            Opcode::GetNumKeys => Request::GetNumKeys,
            Opcode::DeleteKey => Request::DeleteKey(cursor.key()?),
            Opcode::Append => Request::Append(cursor.key()?, cursor.value()?),
            Opcode::MultiGet => {
                Request::MultiGet(self.list(cursor, [cursor.limits.key_len], Cursor::key)?)
            }
            Opcode::MultiSet => Request::MultiSet(self.list(
                cursor,
                [cursor.limits.key_len, cursor.limits.value_len],
                |pair| {
                    pair.key()?;
                    pair.value()
                },
            )?),
            Opcode::CancelWait => Request::CancelWait,
            Opcode::Ping => Request::Ping(cursor.array()?),
            Opcode::QueuePush => Request::QueuePush(cursor.key()?, cursor.value()?),
            Opcode::QueuePop => Request::QueuePop(cursor.key()?),
            Opcode::QueueLen => Request::QueueLen(cursor.key()?),
            Opcode::ListKeys => Request::ListKeys,
            Opcode::Barrier => Request::Barrier {
                key: cursor.key()?,
                world_size: cursor.integer()?,
            },
        })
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
        items += cursor.skip_sound_items(count - items, max_lens);
        // Only to learn what is wrong with the next one.
        for items in items..count {
            let offset = cursor.offset;
            if let Err(stop) = item(cursor) {
                self.checked = Some(Checkpoint { items, offset });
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
    fn skip_sound_items<const FIELDS: usize>(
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
