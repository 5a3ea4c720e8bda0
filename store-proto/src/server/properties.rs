//! What must hold of the server's end of the native protocol for any bytes. Property tests and the fuzzer share it.

use std::io::Write;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;

use super::{Connection, Local, Service, Unsent};
use crate::c10d::{MAGIC, SWITCH};
use crate::native::{self, Attach, Head, Op, ReplyHeader, RequestHeader};
use crate::{Hello, WireLimits};

/// Small, so that inputs reach both sides of each.
const LIMITS: WireLimits = WireLimits {
    key_len: 8,
    value_len: 24,
    keys: 4,
    request_len: 100,
};
const MEMORY: usize = 1 << 30;

/// Gives the replies, and whether the connection was kept.
fn answer(input: &[u8], piece_len: usize) -> (Vec<ReplyHeader>, bool) {
    let (backend, now) = (Local::new(MEMORY, LIMITS.value_len, 0), Duration::ZERO);
    let service = &mut Service::new(Box::new(backend), &Hello::ours(0, LIMITS), MEMORY, None);
    let (mut connection, mut sent) = (
        Connection::new(service, ([127, 0, 0, 1], 1).into()),
        Vec::new(),
    );
    let is_kept = input.chunks(piece_len).all(|mut piece| {
        loop {
            let received =
                connection.receive(service, std::mem::take(&mut piece), now, &|_| Bytes::new());
            let flushed = connection.poll_flush(|unsent| {
                Poll::Ready(match unsent {
                    Unsent::Bytes(bytes) => sent.write(bytes),
                    Unsent::Slices(slices) => sent.write_vectored(slices),
                    Unsent::File(..) => panic!("the service was given no files"),
                })
            });
            assert!(flushed.is_ready());
            if received.is_err() || !connection.has_deferred() {
                return received.is_ok();
            }
        }
    });

    connection.close(service, now);
    service.tick(Duration::from_secs(3600));
    let (left, waits) = (service.figures(), service.waits().bytes());
    assert_eq!((left.sessions, left.session_bytes, waits), (0, 0, 0));
    (headers(&sent), is_kept)
}

fn headers(mut frames: &[u8]) -> Vec<ReplyHeader> {
    let mut headers = Vec::new();
    while !frames.is_empty() {
        let head: Head<ReplyHeader> = Head::parse(frames).ok().flatten().expect("a whole head");
        let (body, rest) = frames[head.len..].split_at(head.body_len as usize);
        assert!(native::values(body.to_vec().into()).is_ok());
        headers.push(head.header);
        frames = rest;
    }
    headers
}

fn in_a_session(bytes: &[u8]) -> Vec<u8> {
    let mut input = [&[0], &MAGIC.to_le_bytes()[..], &[SWITCH]].concat();
    let attach = RequestHeader {
        op: Op::Attach.into(),
        attach: Some(Attach::default().into()),
        ..RequestHeader::default()
    };
    native::head(&attach, 0, &mut input);
    [&input, bytes].concat()
}

/// Every reply is a frame, where the bytes are split makes no difference, and the session leaves nothing
/// behind.
pub fn check(bytes: &[u8]) {
    let input = in_a_session(bytes);
    let whole = answer(&input, usize::MAX);
    for piece_len in [1, 13] {
        assert_eq!(answer(&input, piece_len), whole);
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Any operation, known or not, with any strings.
    fn frame(rng: &mut Rng, id: u64) -> Vec<u8> {
        let (mut body, mut frame) = (Vec::new(), Vec::new());
        for _ in 0..rng.u8(..6) {
            let len = [0, 1, 1, 1, 9, 30][rng.usize(..6)];
            body.extend((len as u64).to_le_bytes());
            body.extend(vec![rng.u8(b'1'..=b'2'); len]);
        }
        let header = RequestHeader {
            id,
            op: rng.i32(Op::Ping as i32..30),
            done: vec![rng.u64(..id)],
            number: rng.i64(-1..3),
            attach: None,
        };
        native::head(&header, body.len(), &mut frame);
        [frame, body].concat()
    }

    #[test]
    fn no_whole_frame_ends_the_connection() {
        for seed in 0..100 {
            let mut rng = Rng::with_seed(seed);
            let frames = Vec::from_iter((1..20).flat_map(|id| frame(&mut rng, id)));
            check(&frames);
            let (replies, is_kept) = answer(&in_a_session(&frames), usize::MAX);
            assert!(is_kept && replies.len() > 10, "seed {seed}");
        }
    }

    #[test]
    fn damaged_frames_end_alike_at_every_split() {
        for seed in 0..300 {
            let mut rng = Rng::with_seed(seed);
            let mut frames = Vec::from_iter((1..4).flat_map(|id| frame(&mut rng, id)));
            let place = rng.usize(..frames.len());
            frames[place] = rng.u8(..);
            check(&frames);
        }
    }
}
