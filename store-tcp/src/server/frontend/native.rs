//! The native protocol. A refusal is a reply, and a write that comes again is answered from its receipt.

use store_core::Bytes;
use store_hash::machine::{Caller, Command, ListedLease, Reply};

use super::exchange::Exchange;
use crate::protocol::native::{
    self, BadFrame, FOR_AN_ITEM, Head, MISSING, Op, RefusalKind, Refused, ReplyHeader,
    RequestHeader,
};
use crate::protocol::{Fields, JOIN_KEY};
use crate::server::drops::Dropped;
use crate::server::output::{Output, SHARE_FROM, SendfileCache};
use crate::server::service::{PeerId, Receipt, Service, SessionId, SessionKey};
use crate::server::upstream::{Asker, Outcome};

/// Of the length before each string.
const SIZE_LEN: usize = size_of::<u64>();
/// A page of keys ends once it is this long.
const PAGE_BYTES: usize = 64 << 10;
/// A reply that needs no more memory than this is never refused.
const ALWAYS_FITS: usize = 4 << 10;

#[derive(Default)]
pub(in crate::server) struct Native {
    /// What is left of the body of a refused request.
    skipping: u64,
    /// The length of the frame that is still arriving, once it has been found to fit. That room is kept for it.
    pub(super) reserved: usize,
}

pub(super) fn report_released(service: &mut Service, peer: PeerId, output: &mut Output) {
    for id in service.take_released(peer) {
        put_head(&reply_to(id), 0, output);
    }
    for (id, outcome) in service.take_forwarded(peer) {
        let room = service.room().max(ALWAYS_FITS);
        let answered = outcome.and_then(|outcome| match outcome {
            // The upstream is asked once, so there are no pages.
            Outcome::Keys(keys) => {
                put_head(
                    &reply_to(id),
                    keys.iter().map(|key| SIZE_LEN + key.len()).sum(),
                    output,
                );
                keys.iter().for_each(|key| output.put_field(key));
                Ok(Answer::Written)
            }
            outcome => answer(
                id,
                outcome.as_reply(),
                room,
                output,
                &mut SendfileCache::none(),
            ),
        });
        match answered {
            Ok(Answer::Short(receipt)) => put_receipt(&receipt, output),
            Ok(Answer::Written | Answer::Parked) => {}
            Err(refused) => put_receipt(&refusal(id, refused), output),
        }
    }
}

impl Native {
    /// Takes frames off `input`.
    pub(super) fn answer(
        &mut self,
        exchange: &mut Exchange<'_>,
        input: &mut &[u8],
    ) -> Result<(), Dropped> {
        loop {
            let skipped = self.skipping.min(input.len() as u64);
            (self.skipping, *input) = (self.skipping - skipped, &input[skipped as usize..]);
            if exchange.output.is_full() || exchange.service.holds_back(exchange.peer, input.len())
            {
                return Ok(());
            }
            let Some(Head {
                header,
                len,
                body_len,
            }) = Head::parse(input)?
            else {
                return Ok(());
            };
            let limit = exchange.shared.settings.limits.request_len;
            let admitted = Refused::unless_within("a request", body_len, "bytes", limit);
            let body = match admitted.map(|()| input[len..].get(..body_len as usize)) {
                Ok(Some(body)) => Ok(native::fields(body)?),
                Ok(None) if self.reserved > 0 => return Ok(()),
                Ok(None) => match exchange
                    .service
                    .admit_request(body_len as usize, exchange.now)
                {
                    Ok(()) => {
                        self.reserved = len + body_len as usize;
                        return Ok(());
                    }
                    Err(refused) => Err(refused),
                },
                Err(refused) => Err(refused),
            };
            (self.skipping, self.reserved, *input) = (body_len, 0, &input[len..]);
            answer_frame(exchange, header, body)?;
        }
    }
}

fn answer_frame(
    exchange: &mut Exchange<'_>,
    header: RequestHeader,
    body: Result<Fields<'_>, Refused>,
) -> Result<(), Dropped> {
    let Exchange {
        service,
        output,
        peer,
        shared,
        ..
    } = exchange;
    let (id, op) = (header.id, Op::try_from(header.op));
    let session = match (
        service.session_of(*peer),
        op == Ok(Op::Attach),
        header.attach,
    ) {
        (Some(session), false, _) => session,
        (None, true, Some(attach)) => service.attach(*peer, *attach)?,
        _ => return Err(BadFrame::OutOfTurn.into()),
    };
    (header.done.iter()).for_each(|id| service.finish(session, *id));
    if op != Ok(Op::None) {
        service.count_request();
    }
    match op {
        Ok(Op::None) => {}
        Ok(Op::Attach | Op::Ping) => put_head(&reply_to(id), 0, output),
        Ok(Op::Close) => {
            service.end_session(session);
            return Err(Dropped::Unneeded);
        }
        Ok(Op::Status) => {
            let status = Some(shared.status(service).into());
            put_receipt(&Receipt::new(reply_to(id), status), output);
        }
        Ok(op) => {
            let limits = &shared.settings.limits;
            let command = body.and_then(|body| native::command(op, header.number, body, limits));
            let asker = if op == Op::Wait && header.number == FOR_AN_ITEM {
                Asker::Taker
            } else {
                Asker::Native
            };
            answer_command(exchange, session, id, (op, asker), command);
        }
        Err(_) => {
            let cause = format!("this server does not know the operation {}", header.op);
            put_receipt(
                &refusal(id, Refused::new(RefusalKind::Unsupported, cause)),
                output,
            );
        }
    }
    Ok(())
}

fn answer_command(
    exchange: &mut Exchange<'_>,
    session: SessionKey,
    id: u64,
    (op, asker): (Op, Asker),
    command: Result<Command<'_, Fields<'_>>, Refused>,
) {
    let Exchange {
        service,
        output,
        now,
        ..
    } = exchange;
    let caller = Caller {
        session: SessionId::Native(session),
        request: id,
    };
    if service.is_pending(caller, op.may_park()) {
        return;
    }
    let command = match op.writes().then(|| service.receipt(session, id)) {
        Some(Ok(Some(receipt))) => return put_receipt(receipt, output),
        Some(Err(forgotten)) => Err(forgotten),
        _ => command,
    };
    if let Ok(Command::Add(JOIN_KEY, ranks)) = command {
        service.note_joined(session, ranks);
    }
    if op == Op::Get {
        service.free_up(service.memory_limit() / 16);
    }
    let room = service.room().max(ALWAYS_FITS);
    let executed = command.and_then(|command| {
        if service.forwards(&command) {
            return service
                .forward(caller, command, asker, *now)
                .map(|()| Answer::Written);
        }
        if let Command::Get(keys) = &command
            && let Some(values) = service
                .repeated_read(keys)
                .filter(|values| values.len() <= room)
        {
            put_head(&reply_to(id), values.len(), output);
            output.put_encoded(values, service.sendfile_cache());
            return Ok(Answer::Written);
        }
        service.execute(caller, command, *now, |reply, cache| {
            answer(id, reply, room, output, cache)
        })?
    });
    let receipt = match executed {
        Ok(Answer::Written) => return,
        Ok(Answer::Parked) if !op.writes() => match service.admit_wait(caller) {
            Ok(()) => return,
            Err(refused) => refusal(id, refused),
        },
        // It is sent once the barrier is complete.
        Ok(Answer::Parked) => {
            return service.keep_receipt(session, Receipt::new(reply_to(id), None), *now);
        }
        Ok(Answer::Short(mut receipt)) if op == Op::Count => {
            receipt.header.number -= i64::from(service.has_key(JOIN_KEY));
            receipt
        }
        Ok(Answer::Short(receipt)) => receipt,
        Err(refused) => refusal(id, refused),
    };
    put_receipt(&receipt, output);
    if op.writes() {
        service.keep_receipt(session, receipt, *now);
    }
}

enum Answer {
    /// It has at most one value, and is not in the output yet.
    Short(Receipt),
    /// Or it will be, once the upstream has answered.
    Written,
    Parked,
}

fn answer<'m>(
    id: u64,
    reply: Reply<'m, impl Iterator<Item = Option<&'m Bytes>>>,
    room: usize,
    output: &mut Output,
    cache: &mut SendfileCache,
) -> Result<Answer, Refused> {
    let short = |number, has_more, value| {
        let header = ReplyHeader {
            number,
            has_more,
            ..reply_to(id)
        };
        Answer::Short(Receipt::new(header, value))
    };
    Ok(match reply {
        Reply::Parked => Answer::Parked,
        Reply::Done | Reply::Ready => short(0, false, None),
        Reply::Flag(flag) => short(flag.into(), false, None),
        Reply::Flags(flags) => short(0, false, Some(flags.into_iter().map(u8::from).collect())),
        Reply::Number(number) => short(number, false, None),
        Reply::Value(value) => short(0, false, value.cloned()),
        Reply::Popped { item, .. } => short(0, false, item),
        Reply::Counted { keys, next } => short(
            keys as i64,
            next.is_some(),
            next.map(Bytes::copy_from_slice),
        ),
        Reply::Deleted { keys, has_more } => short(keys as i64, has_more, None),
        Reply::Keys { keys, next } => {
            put_page(id, keys, next, output);
            Answer::Written
        }
        Reply::Leases { leases, next } => {
            put_leases(id, &leases, next, output);
            Answer::Written
        }
        Reply::Values(values) => {
            put_values(id, &Vec::from_iter(values), room, output, cache)?;
            Answer::Written
        }
    })
}

fn put_values(
    id: u64,
    values: &[Option<&Bytes>],
    room: usize,
    output: &mut Output,
    cache: &mut SendfileCache,
) -> Result<(), Refused> {
    let lens = values.iter().map(|value| value.map_or(0, Bytes::len));
    let copied: usize = lens.clone().map(|len| SIZE_LEN + len.min(SHARE_FROM)).sum();
    if copied > room {
        let cause = format!("the server's --max-memory has no room for a reply of {copied} bytes");
        return Err(Refused::new(RefusalKind::Full, cause));
    }
    put_head(&reply_to(id), lens.map(|len| SIZE_LEN + len).sum(), output);
    for value in values {
        match value {
            Some(value) => output.put_stored(value, cache),
            None => output.put(&MISSING.to_le_bytes()),
        }
    }
    Ok(())
}

/// If there are more keys, the last string is where to go on.
fn put_page<'m>(id: u64, mut keys: Vec<&'m [u8]>, next: Option<&'m [u8]>, output: &mut Output) {
    let mut len = 0;
    let is_past_page = |key: &&[u8]| {
        let is_past = len > PAGE_BYTES;
        len += SIZE_LEN + key.len();
        is_past
    };
    let cut = keys.iter().position(is_past_page);
    match cut {
        Some(cut) => keys.truncate(cut + 1),
        None => keys.extend(next),
    }
    let header = ReplyHeader {
        has_more: cut.is_some() || next.is_some(),
        ..reply_to(id)
    };
    put_head(
        &header,
        keys.iter().map(|key| SIZE_LEN + key.len()).sum(),
        output,
    );
    keys.iter().for_each(|key| output.put_field(key));
}

/// A name, a token and a value for each. If there are more, the last string is where to go on.
fn put_leases(id: u64, leases: &[ListedLease<'_>], next: Option<&[u8]>, output: &mut Output) {
    let (mut len, mut count) = (0, 0);
    for (name, _, value) in leases {
        if len <= PAGE_BYTES {
            (len, count) = (len + 4 * SIZE_LEN + name.len() + value.len(), count + 1);
        }
    }
    let next = leases.get(count).map(|(name, ..)| *name).or(next);
    let header = ReplyHeader {
        has_more: next.is_some(),
        ..reply_to(id)
    };
    put_head(
        &header,
        len + next.map_or(0, |next| SIZE_LEN + next.len()),
        output,
    );
    for (name, token, value) in &leases[..count] {
        output.put_field(name);
        output.put_field(&token.to_le_bytes());
        output.put_field(value);
    }
    next.iter().for_each(|next| output.put_field(next));
}

fn reply_to(id: u64) -> ReplyHeader {
    ReplyHeader {
        id,
        ..ReplyHeader::default()
    }
}

fn refusal(id: u64, refused: Refused) -> Receipt {
    let refused = Some(refused.into());
    Receipt::new(
        ReplyHeader {
            refused,
            ..reply_to(id)
        },
        None,
    )
}

fn put_head(header: &ReplyHeader, body_len: usize, output: &mut Output) {
    output.put_with(|out| native::head(header, body_len, out));
}

fn put_receipt(receipt: &Receipt, output: &mut Output) {
    let body_len = (receipt.value.as_ref()).map_or(0, |value| SIZE_LEN + value.len());
    put_head(&receipt.header, body_len, output);
    receipt
        .value
        .iter()
        .for_each(|value| output.put_value(value));
}
