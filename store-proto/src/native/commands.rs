//! Which command a request stands for.

use std::time::Duration;

use crate::{Command, LeaseCommand, LeaseDigest, Page, RefusalKind, Refused, WireCommand};

use super::headers::Op;
use crate::fields::Fields;
use crate::limits::WireLimits;

/// Work on a prefix is done in steps of so many keys, so that it holds up no other client for long.
const PAGE_LEN: usize = 4096;
const PAGE_BYTES: usize = 64 << 10;

/// The command, if its strings are as `op` needs them and within the limits.
pub fn command<'a>(
    op: Op,
    number: i64,
    fields: Fields<'a>,
    limits: &WireLimits,
) -> Result<WireCommand<'a>, Refused> {
    let mut body = Body { fields, limits };
    let ttl = Duration::from_millis(number.unsigned_abs());
    Ok(match op {
        Op::Get | Op::GetPage => Command::Get(body.list(Body::key)?),
        Op::Check => Command::Check(body.list(Body::key)?),
        Op::Presence => Command::Presence(body.list(Body::key)?),
        Op::Wait => Command::Wait(body.list(Body::key)?),
        Op::Set => Command::Set(body.list(|pair| pair.key().and_then(|_| pair.value()))?),
        Op::Append => Command::Append(body.key()?, body.value()?),
        Op::CompareSet => Command::CompareSet(body.key()?, body.value()?, body.value()?),
        Op::Add => Command::Add(body.key()?, number),
        Op::Delete => Command::Delete(body.key()?),
        Op::Count => Command::Count,
        Op::List => Command::List(body.page()?),
        Op::CountPrefix => Command::CountPrefix(body.page()?),
        Op::DeletePrefix => Command::DeletePrefix(body.key()?, PAGE_LEN),
        Op::Push => Command::Push(body.key()?, body.value()?),
        Op::Pop => Command::Pop(body.key()?),
        Op::QueueLen => Command::QueueLen(body.key()?),
        Op::Barrier => Command::Barrier(body.key()?, number),
        Op::AcquireLease => Command::Lease(LeaseCommand::Acquire(
            body.key()?,
            body.number()?,
            body.value()?,
            ttl,
        )),
        Op::RenewLease => Command::Lease(LeaseCommand::Renew(body.key()?, body.number()?, ttl)),
        Op::ReleaseLease => Command::Lease(LeaseCommand::Release(body.key()?, body.number()?)),
        Op::ListLeases => Command::Lease(LeaseCommand::List(body.page()?)),
        Op::WatchLeases => Command::Lease(LeaseCommand::Watch(
            body.key()?,
            LeaseDigest {
                count: body.number()?,
                highest_token: body.number()?,
            },
        )),
        Op::None | Op::Attach | Op::Close | Op::Ping | Op::Status => {
            return Err(Refused::new(
                RefusalKind::Invalid,
                format!("{op:?} is no command"),
            ));
        }
    })
}

struct Body<'a, 'l> {
    fields: Fields<'a>,
    limits: &'l WireLimits,
}

impl<'a> Body<'a, '_> {
    #[inline(always)] // A long list calls it for every key.
    fn string(&mut self, what: &str, limit: usize) -> Result<&'a [u8], Refused> {
        let lacking = || Refused::new(RefusalKind::Invalid, format!("the request lacks {what}"));
        let string = self.fields.next().ok_or_else(lacking)?;
        Refused::unless_within(what, string.len() as u64, "bytes", limit).map(|()| string)
    }

    fn key(&mut self) -> Result<&'a [u8], Refused> {
        self.string("a key", self.limits.key_len)
    }

    fn value(&mut self) -> Result<&'a [u8], Refused> {
        self.string("a value", self.limits.value_len)
    }

    fn number(&mut self) -> Result<u64, Refused> {
        let bytes = self.fields.next().and_then(|bytes| bytes.try_into().ok());
        (bytes.map(u64::from_le_bytes))
            .ok_or_else(|| Refused::new(RefusalKind::Invalid, "the request lacks a number"))
    }

    fn page(&mut self) -> Result<Page<&'a [u8]>, Refused> {
        Ok(Page {
            prefix: self.key()?,
            first: self.key()?,
            len: PAGE_LEN,
            bytes: PAGE_BYTES,
        })
    }

    fn list(
        &mut self,
        item: impl Fn(&mut Self) -> Result<&'a [u8], Refused>,
    ) -> Result<Fields<'a>, Refused> {
        let (all, mut count) = (self.fields.clone(), 0);
        while !self.fields.0.is_empty() {
            item(self)?;
            count += 1;
        }
        Refused::unless_within("a request", count, "keys", self.limits.keys).map(|()| all)
    }
}
