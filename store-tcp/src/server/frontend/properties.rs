//! What must hold of the native frontend for any bytes. Property tests and the fuzzer share it.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use tokio::io::{AsyncRead, ReadBuf};

use super::Frontend;
use crate::protocol::WireLimits;
use crate::protocol::c10d::{MAGIC, SWITCH};
use crate::protocol::native::{self, Attach, Head, Op, ReplyHeader, RequestHeader};
use crate::server::output::Output;
use crate::server::settings::Settings;
use crate::server::shared::Shared;

/// Small, so that inputs reach both sides of each.
const LIMITS: WireLimits = WireLimits {
    key_len: 8,
    value_len: 24,
    keys: 4,
    request_len: 100,
};
const MOST_OUTPUT: usize = 1 << 20;

/// Gives the replies, and whether the connection was kept.
fn answer(input: &[u8], piece_len: usize) -> (Vec<ReplyHeader>, bool) {
    let shared = Shared::new(
        Settings {
            limits: LIMITS,
            ..Settings::default()
        },
        None,
    );
    let peer = shared.service.lock().connect(([127, 0, 0, 1], 1).into());
    let (mut frontend, mut output, mut unanswered) =
        (Frontend::default(), Output::default(), Vec::new());
    let (mut server, mut client) = tokio::io::duplex(MOST_OUTPUT);
    let cx = &mut Context::from_waker(Waker::noop());
    let is_kept = input.chunks(piece_len).all(|piece| {
        unanswered.extend(piece);
        loop {
            let used = frontend.answer(&shared, peer, &unanswered, &mut output);
            let was_full = output.is_full();
            assert!(output.poll_flush(&mut server, cx).is_ready());
            let Ok(used) = used else { return false };
            unanswered.drain(..used);
            if !was_full {
                return true;
            }
        }
    });

    let mut service = shared.service.lock();
    service.disconnect(peer, false, Duration::ZERO);
    service.tick(Duration::from_secs(3600));
    let left = service.figures(Duration::ZERO);
    assert_eq!(
        (left.sessions, left.memory.sessions, left.memory.waits),
        (0, 0, 0)
    );

    let mut sent = vec![0; MOST_OUTPUT];
    let mut sent = ReadBuf::new(&mut sent);
    let _ = Pin::new(&mut client).poll_read(cx, &mut sent);
    (headers(sent.filled()), is_kept)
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
