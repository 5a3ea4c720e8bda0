//! PyTorch's protocol. A connection is a session, and has at most one command parked.

use super::backend::Origin;
use super::dropped::Dropped;
use super::exchange::Exchange;
use super::output::Output;
use super::sendfile::SendfileCache;
use super::service::Service;
use crate::c10d::{CANCELLED, Decoder, NOT_READY, READY, Request};
use crate::{Command, PeerId, Reply, SIZE_LEN, SessionId, Values, WireCommand};

pub(super) fn put_inbox(
    service: &mut Service,
    peer: PeerId,
    output: &mut Output,
) -> Result<(), Dropped> {
    for (_, reply) in service.take_inbox(peer) {
        let (reply, room) = (reply.map_err(Dropped::Refused)?, service.room_beside_data());
        let written = put_reply(reply, room, output, &mut SendfileCache::none());
        written.map_err(|held| service.eviction(held))?;
    }
    Ok(())
}

/// Takes requests off `input`. It gives true if the last asked for the native protocol.
pub(super) fn answer_until_switch(
    decoder: &mut Decoder,
    exchange: &mut Exchange<'_>,
    input: &mut &[u8],
) -> Result<bool, Dropped> {
    let (peer, limits) = (exchange.peer, &exchange.service.limits());
    while !exchange.must_defer(input.len())
        && let Some((request, len)) = decoder.decode(input, limits)?
    {
        *input = &input[len..];
        if exchange.service.has_late_replies(peer) {
            put_inbox(exchange.service, peer, exchange.output)?;
        }
        exchange.service.count_request();
        if !matches!(request, Request::CancelWait) {
            exchange.service.keep_wake(peer);
        }
        match request {
            Request::Validate => exchange.service.handshake_done(peer),
            Request::Ping(nonce) => exchange.output.put(&nonce),
            Request::CancelWait => {
                exchange.service.stop_waiting(peer, exchange.now);
                exchange.output.put(&[CANCELLED]);
            }
            Request::Switch => {
                exchange.service.stop_waiting(peer, exchange.now);
                return Ok(true);
            }
            Request::Command(command) => execute(exchange, command)?,
        }
        exchange.service.make_room(peer)?;
    }
    Ok(false)
}

#[inline]
fn execute(exchange: &mut Exchange<'_>, command: WireCommand<'_>) -> Result<(), Dropped> {
    let Exchange {
        service,
        output,
        peer,
        now,
        ..
    } = exchange;
    let may_park = matches!(command, Command::Wait(_) | Command::Barrier(..));
    if may_park {
        service.stop_waiting(*peer, *now);
    }
    // A wait has a request of its own, since it may stay parked while later ones are answered.
    let caller = SessionId::Connection(*peer).caller((!may_park).into());
    let room = service.room_beside_data();
    let written = service.execute(command, caller, Origin::Stock, *now, |reply, cache| {
        put_reply(reply, room, output, cache)
    });
    let written = written.map_err(Dropped::Refused)?.unwrap_or(Ok(()));
    written.map_err(|held| service.eviction(held))
}

/// It fails with the memory that the output holds, if that is more than `room`.
#[inline]
fn put_reply(
    reply: Reply<impl Values>,
    room: usize,
    output: &mut Output,
    cache: &mut SendfileCache,
) -> Result<(), usize> {
    match reply {
        Reply::Done => {}
        Reply::Ready | Reply::Flag(true) => output.put(&[READY]),
        Reply::Flag(false) => output.put(&[NOT_READY]),
        Reply::Number(number) => output.put(&number.to_le_bytes()),
        Reply::Value(value) => output.put_value(&value.unwrap_or_default()),
        Reply::Encoded(values) => output.put_encoded(values, cache),
        Reply::Values(values) => {
            for value in values.each() {
                match value {
                    Some(value) => output.put_stored(value, cache),
                    None => output.put_field(&[]),
                }
                if output.own_bytes() > room {
                    return Err(output.own_bytes());
                }
            }
        }
        Reply::Popped { item, len_before } => {
            output.put_size(len_before);
            item.iter().for_each(|item| output.put_value(item));
        }
        Reply::Keys { keys, .. } => {
            output.put_size(keys.len());
            let len = keys.iter().map(|key| SIZE_LEN + key.len()).sum();
            if len > room {
                return Err(len);
            }
            keys.iter().for_each(|key| output.put_field(key));
        }
        // No request of this protocol has such a reply.
        Reply::Flags(_) | Reply::Counted { .. } | Reply::Deleted { .. } | Reply::Leases { .. } => {}
    }
    Ok(())
}
