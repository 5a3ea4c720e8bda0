//! PyTorch's protocol. A connection is a session, and has at most one command parked.

use store_core::Bytes;
use store_hash::machine::{Caller, Command, Reply};

use super::exchange::Exchange;
use crate::protocol::Fields;
use crate::protocol::c10d::{CANCELLED, Decoder, NOT_READY, READY, Request};
use crate::server::drops::Dropped;
use crate::server::output::{Output, SendfileCache};
use crate::server::service::{PeerId, Service, SessionId};
use crate::server::upstream::Asker;

#[inline]
pub(super) fn report_released(service: &mut Service, peer: PeerId, output: &mut Output) {
    if service.take_is_released(peer) {
        output.put(&[READY]);
    }
}

pub(super) fn report_forwarded(
    service: &mut Service,
    peer: PeerId,
    output: &mut Output,
) -> Result<(), Dropped> {
    for (_, outcome) in service.take_forwarded(peer) {
        let (outcome, limit, room) = (
            outcome.map_err(Dropped::Refused)?,
            service.memory_limit(),
            service.room_beside_data(),
        );
        put_reply(
            outcome.as_reply(),
            &[],
            room,
            output,
            &mut SendfileCache::none(),
        )
        .map_err(|held| Dropped::Evicted { held, limit })?;
    }
    Ok(())
}

/// Takes requests off `input`. It gives true if the last asked for the native protocol.
pub(super) fn answer_until_switch(
    decoder: &mut Decoder,
    exchange: &mut Exchange<'_>,
    input: &mut &[u8],
) -> Result<bool, Dropped> {
    let (peer, limits) = (exchange.peer, &exchange.shared.settings.limits);
    while !exchange.output.is_full()
        && !exchange.service.holds_back(peer, input.len())
        && let Some((request, len)) = decoder.decode(input, limits)?
    {
        *input = &input[len..];
        report_released(exchange.service, peer, exchange.output);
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
fn execute(exchange: &mut Exchange<'_>, command: Command<'_, Fields<'_>>) -> Result<(), Dropped> {
    let Exchange {
        service,
        output,
        peer,
        now,
        ..
    } = exchange;
    let mut if_missing = &[][..];
    match command {
        Command::Wait(_) | Command::Barrier(..) => service.stop_waiting(*peer, *now),
        Command::CompareSet(_, expected, _) => if_missing = expected,
        _ => {}
    }
    let caller = Caller {
        session: SessionId::Connection(*peer),
        request: 0,
    };
    if service.forwards(&command) {
        // A wait may stay parked while later requests are answered.
        let request = u64::from(!matches!(command, Command::Wait(_) | Command::Barrier(..)));
        return service
            .forward(Caller { request, ..caller }, command, Asker::Stock, *now)
            .map_err(Dropped::Refused);
    }
    if let Command::Get(keys) = &command
        && let Some(values) = service.repeated_read(keys)
    {
        output.put_encoded(values, service.sendfile_cache());
        return Ok(());
    }
    let (limit, room) = (service.memory_limit(), service.room_beside_data());
    let written = service.execute(caller, command, *now, |reply, cache| {
        put_reply(reply, if_missing, room, output, cache)
    });
    (written.map_err(Dropped::Refused)?).map_err(|held| Dropped::Evicted { held, limit })
}

/// It fails with the memory that the output holds, if that is more than `room`.
#[inline]
fn put_reply<'m>(
    reply: Reply<'m, impl Iterator<Item = Option<&'m Bytes>>>,
    if_missing: &[u8],
    room: usize,
    output: &mut Output,
    cache: &mut SendfileCache,
) -> Result<(), usize> {
    match reply {
        Reply::Done | Reply::Parked => {}
        Reply::Ready | Reply::Flag(true) => output.put(&[READY]),
        Reply::Flag(false) => output.put(&[NOT_READY]),
        Reply::Number(number) => output.put(&number.to_le_bytes()),
        Reply::Value(Some(value)) => output.put_value(value),
        Reply::Value(None) => output.put_field(if_missing),
        Reply::Values(values) => {
            for value in values {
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
            let len = keys.iter().map(|key| size_of::<u64>() + key.len()).sum();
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
