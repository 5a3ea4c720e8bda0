//! The native protocol. A refusal is a reply, and a write that comes again is answered from its receipt.

use bytes::Bytes;

use super::backend::Origin;
use super::dropped::Dropped;
use super::exchange::Exchange;
use super::output::{Output, SHARE_FROM};
use super::receipts::Receipt;
use super::sendfile::SendfileCache;
use super::service::Service;
use crate::native::{self, BadFrame, FOR_AN_ITEM, Head, MISSING, Op, ReplyHeader, RequestHeader};
use crate::{
    Fields, PeerId, RefusalKind, Refused, Reply, SIZE_LEN, SessionId, SessionKey, Values,
    WireCommand,
};

/// A reply that needs no more memory than this is never refused.
const ALWAYS_FITS: usize = 4 << 10;

/// How far a connection's next frame has come.
#[derive(Debug, Default)]
pub(super) struct FrameReader {
    /// What is left of the body of a refused request.
    skipping: u64,
    /// The length of the frame that is still arriving, once it has been found to fit. That room is kept for it.
    reserved: usize,
}

pub(super) fn put_inbox(service: &mut Service, peer: PeerId, output: &mut Output) {
    for (id, reply) in service.take_inbox(peer) {
        let (room, cache) = (service.room().max(ALWAYS_FITS), &mut SendfileCache::none());
        let put = |reply| put_reply(id, reply, (room, None), output, cache);
        if let Err(refused) = reply.and_then(put) {
            put_receipt(&Receipt::refusal(id, refused), output);
        }
    }
}

impl FrameReader {
    pub(super) fn reserved(&self) -> usize {
        self.reserved
    }

    /// Takes frames off `input`.
    pub(super) fn answer(
        &mut self,
        exchange: &mut Exchange<'_>,
        input: &mut &[u8],
    ) -> Result<(), Dropped> {
        loop {
            let skipped = self.skipping.min(input.len() as u64);
            (self.skipping, *input) = (self.skipping - skipped, &input[skipped as usize..]);
            if exchange.must_defer(input.len()) {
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
            let limit = exchange.service.limits().request_len;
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
        status,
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
    (header.done.iter()).for_each(|id| service.finish(session, *id..=*id));
    if op != Ok(Op::None) {
        service.count_request();
    }
    match op {
        Ok(Op::None) => {}
        Ok(Op::Attach | Op::Ping) => put_strings(id, false, [].into_iter(), output),
        Ok(Op::Close) => {
            service.end_session(session);
            return Err(Dropped::Unneeded);
        }
        Ok(Op::Status) => {
            put_strings(id, false, [&status(service)[..]].into_iter(), output);
        }
        Ok(op) => {
            let limits = &service.limits();
            let command = body.and_then(|body| native::command(op, header.number, body, limits));
            let origin = match (op, header.number) {
                (Op::Wait, FOR_AN_ITEM) => Origin::Taker,
                _ => Origin::Native,
            };
            let page_len = (op == Op::GetPage).then_some(header.number.unsigned_abs() as usize);
            answer_command(exchange, session, id, (op, origin, page_len), command);
        }
        Err(_) => {
            let cause = format!("this server does not know the operation {}", header.op);
            put_receipt(
                &Receipt::refusal(id, Refused::new(RefusalKind::Unsupported, cause)),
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
    (op, origin, page_len): (Op, Origin, Option<usize>),
    command: Result<WireCommand<'_>, Refused>,
) {
    let Exchange {
        service,
        output,
        now,
        ..
    } = exchange;
    let caller = SessionId::Native(session).caller(id);
    if service.is_pending(caller, op.may_park()) {
        return;
    }
    let command = match op.writes().then(|| service.receipt(session, id)) {
        Some(Ok(Some(receipt))) => return put_receipt(receipt, output),
        Some(Err(forgotten)) => Err(forgotten),
        _ => command,
    };
    let mut room = ALWAYS_FITS;
    if matches!(op, Op::Get | Op::GetPage) {
        service.free_up_for_a_read();
        room = room.max(service.room());
    }
    let written = command.and_then(|command| {
        let written = service.execute(command, caller, origin, *now, |reply, cache| {
            put_reply(id, reply, (room, page_len), output, cache)
        });
        written?.transpose()
    });
    let receipt = written.map(Option::flatten).unwrap_or_else(|refused| {
        let refusal = Receipt::refusal(id, refused);
        put_receipt(&refusal, output);
        Some(refusal)
    });
    if let Some(receipt) = receipt.filter(|_| op.writes()) {
        service.keep_receipt(session, receipt, *now);
    }
}

/// Writes a reply, unless its values take more than `room`. One without a list is given back as a receipt.
#[inline]
fn put_reply(
    id: u64,
    reply: Reply<impl Values>,
    (room, page_len): (usize, Option<usize>),
    output: &mut Output,
    cache: &mut SendfileCache,
) -> Result<Option<Receipt>, Refused> {
    match Receipt::of(id, reply) {
        Ok(receipt) => {
            put_receipt(&receipt, output);
            return Ok(Some(receipt));
        }
        Err(Reply::Values(values)) => {
            let mut values = Vec::from_iter(values.each());
            if let Some(page_len) = page_len {
                let lens = values.iter().map(|value| value.map_or(0, Bytes::len));
                values.truncate(first_page(lens, page_len).0);
            }
            put_values(id, &values, room, output, cache)?;
        }
        Err(Reply::Encoded(mut values)) => {
            if let Some(page_len) = page_len.filter(|page_len| *page_len < values.len()) {
                values.truncate(first_page(Fields(&values).map(<[u8]>::len), page_len).1);
            }
            check_room(values.len(), room)?;
            put_head(id, false, values.len(), output);
            output.put_encoded(values, cache);
        }
        // If there are more keys or leases, the last string is where to go on.
        Err(Reply::Keys { keys, next }) => {
            let strings = keys.iter().chain(&next).map(|key| &**key);
            put_strings(id, next.is_some(), strings, output);
        }
        Err(Reply::Leases { leases, next }) => {
            let tokens = Vec::from_iter(leases.iter().map(|(_, token, _)| token.to_le_bytes()));
            let strings = (leases.iter().zip(&tokens))
                .flat_map(|((name, _, value), token)| [&name[..], token, value]);
            put_strings(id, next.is_some(), strings.chain(next.as_deref()), output);
        }
        // Every other reply has the form of a receipt.
        Err(_) => {}
    }
    Ok(None)
}

/// How many values make a page, and their length in a reply. The one that fills the page is its last.
fn first_page(value_lens: impl Iterator<Item = usize>, page_len: usize) -> (usize, usize) {
    let (mut count, mut len) = (0, 0);
    for value_len in value_lens {
        (count, len) = (count + 1, len + SIZE_LEN + value_len);
        if len >= page_len {
            break;
        }
    }
    (count, len)
}

fn check_room(copied: usize, room: usize) -> Result<(), Refused> {
    if copied <= room {
        return Ok(());
    }
    Err(Refused::full(format_args!("a reply of {copied} bytes")))
}

fn put_values(
    id: u64,
    values: &[Option<&Bytes>],
    room: usize,
    output: &mut Output,
    cache: &mut SendfileCache,
) -> Result<(), Refused> {
    let lens = values.iter().map(|value| value.map_or(0, Bytes::len));
    let copied = lens.clone().map(|len| SIZE_LEN + len.min(SHARE_FROM));
    check_room(copied.sum(), room)?;
    put_head(id, false, lens.map(|len| SIZE_LEN + len).sum(), output);
    for value in values {
        match value {
            Some(value) => output.put_stored(value, cache),
            None => output.put(&MISSING.to_le_bytes()),
        }
    }
    Ok(())
}

fn put_strings<'s>(
    id: u64,
    has_more: bool,
    strings: impl Iterator<Item = &'s [u8]> + Clone,
    output: &mut Output,
) {
    let body_len = strings.clone().map(|string| SIZE_LEN + string.len()).sum();
    put_head(id, has_more, body_len, output);
    strings.for_each(|string| output.put_field(string));
}

fn put_head(id: u64, has_more: bool, body_len: usize, output: &mut Output) {
    let header = ReplyHeader {
        id,
        has_more,
        ..ReplyHeader::default()
    };
    output.put_with(|out| native::head(&header, body_len, out));
}

fn put_receipt(Receipt { header, value }: &Receipt, output: &mut Output) {
    let body_len = value.as_ref().map_or(0, |value| SIZE_LEN + value.len());
    output.put_with(|out| native::head(header, body_len, out));
    value.iter().for_each(|value| output.put_value(value));
}
