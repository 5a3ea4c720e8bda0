//! Puts reply frames together from the pieces in which they arrive.

use bytes::Bytes;

use crate::fields::fill;
use crate::native::{self, BadFrame, Head, ReplyHeader};

/// So much is taken at a time while a head is incomplete. Most heads are far shorter.
const HEAD_STEP: usize = 256;

/// A reply, as its client reads it.
#[derive(Debug, PartialEq)]
pub struct ReplyFrame {
    /// Which request it answers, and its number or its refusal.
    pub header: ReplyHeader,
    /// The strings of its body.
    pub values: Vec<Option<Bytes>>,
}

impl ReplyFrame {
    /// The last string.
    pub fn value(mut self) -> Option<Bytes> {
        self.values.pop().flatten()
    }

    /// The number, for a reply in which that is never negative.
    pub fn count(&self) -> u64 {
        self.header.number.unsigned_abs()
    }
}

/// How far the next reply has come.
#[derive(Debug, Default)]
pub struct ReplyReader {
    partial_head: Vec<u8>,
    /// With what has come of its body.
    head: Option<(Head<ReplyHeader>, Vec<u8>)>,
}

impl ReplyReader {
    /// Whether part of a body has come.
    pub fn is_within_body(&self) -> bool {
        self.head.is_some()
    }

    /// Takes bytes off `input`, up to the end of the next reply.
    pub fn feed(&mut self, input: &mut &[u8]) -> Result<Option<ReplyFrame>, BadFrame> {
        let (head, mut body) = match self.head.take() {
            Some(begun) => begun,
            None => match self.take_head(input)? {
                Some(head) => (head, Vec::new()),
                None => return Ok(None),
            },
        };
        let len = usize::try_from(head.body_len).map_err(|_| BadFrame::Body)?;
        fill(&mut body, len, input);
        if body.len() < len {
            self.head = Some((head, body));
            return Ok(None);
        }
        Ok(Some(ReplyFrame {
            header: head.header,
            values: native::values(body.into())?,
        }))
    }

    fn take_head(&mut self, input: &mut &[u8]) -> Result<Option<Head<ReplyHeader>>, BadFrame> {
        if self.partial_head.is_empty()
            && let Some(head) = Head::parse(input)?
        {
            *input = &input[head.len..];
            return Ok(Some(head));
        }
        while !input.is_empty() {
            let (had, step) = (self.partial_head.len(), input.len().min(HEAD_STEP));
            self.partial_head.extend_from_slice(&input[..step]);
            if let Some(head) = Head::parse(&self.partial_head)? {
                *input = &input[head.len - had..];
                self.partial_head.clear();
                return Ok(Some(head));
            }
            *input = &input[step..];
        }
        Ok(None)
    }
}

/// Any bytes must give the same replies, however they are cut.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_replies(input: &[u8]) {
    let read = |piece_len: usize| {
        let (mut reader, mut replies) = (ReplyReader::default(), Vec::new());
        for mut piece in input.chunks(piece_len) {
            while !piece.is_empty() {
                match reader.feed(&mut piece) {
                    Ok(reply) => replies.extend(reply),
                    Err(bad) => return (replies, Some(bad)),
                }
            }
        }
        (replies, None)
    };
    let whole = read(usize::MAX);
    for piece_len in [1, 7, 300] {
        assert_eq!(read(piece_len), whole);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::native::MISSING;
    use crate::{RefusalKind, Refused};

    fn frames() -> (Vec<u8>, [ReplyFrame; 2]) {
        let header = |id| ReplyHeader {
            id,
            ..ReplyHeader::default()
        };
        let refused = Some(Refused::new(RefusalKind::Full, "long ".repeat(200)).into());
        let replies = [
            ReplyFrame {
                header: header(1),
                values: vec![Some("one".into()), None],
            },
            ReplyFrame {
                header: ReplyHeader {
                    refused,
                    ..header(2)
                },
                values: Vec::new(),
            },
        ];
        let (body, mut bytes) = (
            [&3_u64.to_le_bytes()[..], b"one", &MISSING.to_le_bytes()].concat(),
            Vec::new(),
        );
        native::head(&replies[0].header, body.len(), &mut bytes);
        bytes.extend(body);
        native::head(&replies[1].header, 0, &mut bytes);
        (bytes, replies)
    }

    #[test]
    fn replies_come_out_as_they_went_in() {
        let (bytes, expected) = frames();
        let (mut reader, mut input) = (ReplyReader::default(), &bytes[..]);
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| reader.feed(&mut input).unwrap())),
            expected
        );
        check_replies(&bytes);
    }

    #[test]
    fn damaged_replies_read_alike_in_any_pieces() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (mut bytes, _) = frames();
            bytes[rng.usize(..60)] = rng.u8(..);
            crate::check_replies(&bytes);
        }
    }
}
