//! The log's format: records of a name and a value, each behind its length as a little-endian `u32`.
//!
//! There is no header or checksum, so what is a store, and what is a torn tail, is judged by names.

use std::io::{self, BufRead, Read};

use store_core::Bytes;

use super::values::Values;
use crate::disk::MAX_KEY_LEN;

/// What a caller's key starts with.
pub(super) const KEY: &[u8] = b"/";
/// What the record of a caller's deletion starts with.
pub(super) const DELETED_KEY: &[u8] = b"-/";
/// Counts the handles that are open.
pub(super) const REFCOUNT: &[u8] = b"refcount/";
/// Counts the handles that have closed.
pub(super) const CLEANUP: &[u8] = b"cleanup/";

/// Every log starts with this, and one digit.
const FIRST_RECORD: &[u8] = b"\x09\0\0\0refcount/\x01\0\0\0";
const MAX_NAME_LEN: u64 = (MAX_KEY_LEN + DELETED_KEY.len()) as u64;

/// The limits keep both lengths within `u32`.
pub(super) fn encode(log: &mut Vec<u8>, name_prefix: &[u8], key: &str, value: &[u8]) {
    log.extend(((name_prefix.len() + key.len()) as u32).to_le_bytes());
    log.extend(name_prefix);
    log.extend(key.as_bytes());
    log.extend((value.len() as u32).to_le_bytes());
    log.extend(value);
}

/// What follows the last whole record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tail {
    None,
    /// The start of a record whose writer died. It is safe to cut off.
    Torn,
    /// The tail begins as a torn record does, but [ends in a whole one](ends_in_record). It is left alone.
    Ambiguous,
    /// Something that no store wrote, and that must be left alone.
    Foreign,
}

/// The state that a log's records add up to.
#[derive(Debug, Default)]
pub(super) struct Contents {
    /// The caller's keys, without their slash.
    pub(super) values: Values,
    pub(super) refcount: Option<Bytes>,
    pub(super) cleanup: Option<Bytes>,
    /// Where the last whole record ends.
    pub(super) len: u64,
}

impl Contents {
    /// Applies the whole records among the next `available` bytes, and reports each new key.
    pub(super) fn replay(
        &mut self,
        log: impl BufRead,
        available: u64,
        mut on_new_key: impl FnMut(&[u8]),
    ) -> io::Result<Tail> {
        let mut log = log.take(available);
        // All of a record but its value.
        let mut head = Vec::new();
        while log.limit() > 0 {
            head.clear();
            let Some(value_len) = self.read_head(&mut log, &mut head)? else {
                return Ok(self.classify_fragment(&head));
            };
            let name = &head[4..head.len() - 4];
            // A store's first act is to count itself. Until then, only known names are trusted.
            if self.refcount.is_none() && !is_known(name) {
                return Ok(Tail::Foreign);
            }
            let key = name.strip_prefix(KEY).unwrap_or_default();
            let bytes = match log.fill_buf()?.get(..value_len) {
                Some(value) => {
                    let bytes = self.values.allocate(key, value);
                    log.consume(value_len);
                    bytes
                }
                None => read_behind(key, value_len, &mut log)?,
            };
            self.len += (head.len() + value_len) as u64;
            match name {
                REFCOUNT => self.refcount = Some(bytes),
                CLEANUP => self.cleanup = Some(bytes),
                [b'/', ..] => {
                    let is_new = self.values.insert(key, bytes);
                    is_new.then(|| on_new_key(key));
                }
                [b'-', b'/', key @ ..] => self.values.remove(key),
                _ => {}
            }
        }
        Ok(Tail::None)
    }

    /// Gives the value's length if the whole record is there. No length is allocated unchecked.
    fn read_head(
        &self,
        log: &mut io::Take<impl BufRead>,
        head: &mut Vec<u8>,
    ) -> io::Result<Option<usize>> {
        // Most records lie whole in the buffer.
        let buffered = log.fill_buf()?;
        if let Some((name, rest)) = split_field(buffered)
            && let Some((value, _)) = split_field(rest)
            && name.len() as u64 <= MAX_NAME_LEN
        {
            let value_len = value.len();
            head.extend_from_slice(&buffered[..name.len() + 8]);
            log.consume(head.len());
            return Ok(Some(value_len));
        }
        let mut read_through_length = |len: u64| -> io::Result<Option<(u64, u64)>> {
            let start = head.len();
            let is_whole = len <= log.limit();
            // Of a name that is cut short, its start is enough to judge it by.
            let len = if is_whole { len } else { log.limit().min(32) };
            head.resize(start + len as usize, 0);
            log.read_exact(&mut head[start..])?;
            let length = head.last_chunk().filter(|_| is_whole);
            Ok(length.map(|length| (u32::from_le_bytes(*length).into(), log.limit())))
        };
        let Some((name_len, _)) = read_through_length(4)? else {
            return Ok(None);
        };
        if self.refcount.is_none() && name_len > MAX_NAME_LEN {
            return Ok(None);
        }
        let value = read_through_length(name_len + 4)?;
        Ok(value.and_then(|(len, left)| (len <= left).then_some(len as usize)))
    }

    fn classify_fragment(&self, head: &[u8]) -> Tail {
        let is_torn = match head.split_first_chunk() {
            _ if self.refcount.is_none() => self.len == 0 && FIRST_RECORD.starts_with(head),
            None => true,
            Some((name_len, rest)) => {
                let name_len = u32::from_le_bytes(*name_len) as usize;
                let name = &rest[..name_len.min(rest.len())];
                let begins =
                    |counter: &[u8]| counter.len() == name_len && counter.starts_with(name);
                name_len as u64 <= MAX_NAME_LEN
                    && (matches!(name, [] | [b'/' | b'-', ..])
                        || begins(REFCOUNT)
                        || begins(CLEANUP))
            }
        };
        if is_torn { Tail::Torn } else { Tail::Foreign }
    }
}

/// Gives `start`, followed by the next `len` bytes of the log.
fn read_behind(start: &[u8], len: usize, log: &mut impl BufRead) -> io::Result<Bytes> {
    let mut bytes = Vec::with_capacity(start.len() + len);
    bytes.extend_from_slice(start);
    if log.take(len as u64).read_to_end(&mut bytes)? < len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(bytes.into())
}

/// Whether `fragment` ends in a whole record. Then a damaged length may be swallowing the records
/// behind it, which cannot be told from a torn value that is itself a log.
pub(super) fn ends_in_record(fragment: &[u8]) -> bool {
    (1..fragment.len()).any(|start| {
        let rest = split_field(&fragment[start..])
            .filter(|(name, _)| is_known(name))
            .and_then(|(_, rest)| split_field(rest));
        rest.is_some_and(|(_, rest)| rest.is_empty())
    })
}

fn split_field(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*len) as usize)
}

fn is_known(name: &[u8]) -> bool {
    matches!(name, REFCOUNT | CLEANUP | [b'/', ..] | [b'-', b'/', ..])
}
