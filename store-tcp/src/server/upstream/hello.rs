//! Finds what a server can offer in front of another store.

use store_core::Store;
use store_proto::c10d::Opcode;
use store_proto::names::KEY_PREFIX;
use store_proto::native::Op;
use store_proto::{Hello, WireLimits};

pub(super) fn describe(store: &dyn Store, epoch: u64, mut limits: WireLimits) -> Hello {
    let theirs = store.info().limits();
    let at_most = |ours: &mut usize, theirs: Option<usize>| {
        *ours = theirs.map_or(*ours, |theirs| theirs.min(*ours))
    };
    at_most(
        &mut limits.key_len,
        theirs
            .max_key_len
            .map(|len| len.saturating_add(KEY_PREFIX.len())),
    );
    at_most(&mut limits.value_len, theirs.max_value_len);
    at_most(&mut limits.keys, theirs.max_keys_per_call);
    let mut hello = Hello::ours(epoch, limits);
    let leases = [
        Op::AcquireLease,
        Op::RenewLease,
        Op::ReleaseLease,
        Op::ListLeases,
        Op::WatchLeases,
    ];
    let needs: [(bool, &[Opcode], &[Op]); 8] = [
        (
            store.as_appending().is_some(),
            &[Opcode::Append],
            &[Op::Append],
        ),
        (
            store.as_key_deletion().is_some(),
            &[Opcode::DeleteKey],
            &[Op::Delete],
        ),
        (
            store.as_key_counting().is_some(),
            &[Opcode::GetNumKeys],
            &[Op::Count],
        ),
        (
            store.as_key_listing().is_some(),
            &[Opcode::ListKeys],
            &[Op::List, Op::CountPrefix],
        ),
        (
            store.as_prefix_deletion().is_some(),
            &[],
            &[Op::DeletePrefix],
        ),
        (
            store.as_queues().is_some(),
            &[Opcode::QueuePush, Opcode::QueuePop, Opcode::QueueLen],
            &[Op::Push, Op::Pop, Op::QueueLen],
        ),
        // A store renews its leases for as long as this server lives, and not the client.
        (false, &[], &leases),
        // This server's own memory decides how long its pages are.
        (false, &[], &[Op::GetPage]),
    ];
    for (_, opcodes, ops) in needs.into_iter().filter(|(is_there, ..)| !is_there) {
        opcodes
            .iter()
            .for_each(|opcode| hello.opcodes.remove(*opcode));
        ops.iter().for_each(|op| hello.native &= !(1 << *op as u8));
    }
    hello
}
