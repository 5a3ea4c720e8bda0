//! Reads the replies to a batch, from bytes that come in any pieces.

use bytes::Bytes;

use crate::c10d::READY;
use crate::fields::fill;

/// The layout of one reply.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Shape {
    Flag,
    Integer,
    Nonce,
    Values(usize),
    /// A length, then a value if that is above zero.
    Popped,
    /// A count, then that many values.
    Listing,
}

/// Each list is in the order of the requests that added to it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Replies {
    /// Whether each CHECK found its keys.
    pub flags: Vec<bool>,
    /// Sums, counts and lengths.
    pub integers: Vec<i64>,
    /// Values, items and listed keys.
    pub values: Vec<Bytes>,
}

impl Replies {
    /// Whether every CHECK found its keys.
    pub fn all_present(&self) -> bool {
        self.flags.iter().all(|present| *present)
    }
}

/// A value that is arriving.
#[derive(Debug)]
struct Partial {
    bytes: Vec<u8>,
    len: usize,
}

/// How far the replies to one batch have come.
#[derive(Debug, Default)]
pub struct ReplyReader {
    replies: Replies,
    shapes_begun: usize,
    /// Of the shape that was begun last.
    values_left: u64,
    number: [u8; 8],
    number_len: usize,
    value: Option<Partial>,
}

impl ReplyReader {
    /// Takes bytes off `input` until the replies are whole, and then starts afresh. With `None`, it has
    /// taken all.
    pub fn feed(&mut self, shapes: &[Shape], input: &mut &[u8]) -> Option<Replies> {
        loop {
            while self.values_left > 0 {
                let value = self.read_value(input)?;
                self.replies.values.push(value);
                self.values_left -= 1;
            }
            match shapes.get(self.shapes_begun) {
                None => return Some(std::mem::take(self).replies),
                Some(Shape::Flag) => {
                    let flag = self.read_number(1, input)?;
                    self.replies.flags.push(flag == u64::from(READY));
                }
                Some(Shape::Integer) => {
                    let integer = self.read_number(8, input)?;
                    self.replies.integers.push(integer.cast_signed());
                }
                Some(Shape::Nonce) => drop(self.read_number(4, input)?),
                Some(Shape::Values(count)) => self.values_left = *count as u64,
                Some(Shape::Popped) => self.values_left = self.read_number(8, input)?.min(1),
                Some(Shape::Listing) => self.values_left = self.read_number(8, input)?,
            }
            self.shapes_begun += 1;
        }
    }

    /// The replies that have come so far.
    pub fn into_partial(self) -> Replies {
        self.replies
    }

    /// Whether part of a value has come.
    pub fn is_within_value(&self) -> bool {
        self.value.is_some()
    }

    fn read_number(&mut self, len: usize, input: &mut &[u8]) -> Option<u64> {
        let piece = input.split_off(..input.len().min(len - self.number_len))?;
        self.number[self.number_len..][..piece.len()].copy_from_slice(piece);
        self.number_len += piece.len();
        (self.number_len == len).then(|| {
            self.number_len = 0;
            u64::from_le_bytes(std::mem::take(&mut self.number))
        })
    }

    fn read_value(&mut self, input: &mut &[u8]) -> Option<Bytes> {
        let mut value = match self.value.take() {
            Some(value) => value,
            None => Partial {
                len: usize::try_from(self.read_number(8, input)?).unwrap_or(usize::MAX),
                bytes: Vec::new(),
            },
        };
        fill(&mut value.bytes, value.len, input);
        if value.bytes.len() < value.len {
            self.value = Some(value);
            return None;
        }
        Some(value.bytes.into())
    }
}

/// The first eight bytes choose the shapes. The rest must give the same replies, however it is cut.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_replies(input: &[u8]) {
    use Shape::*;
    let Some((choices, input)) = input.split_first_chunk::<8>() else {
        return;
    };
    let shapes = choices
        .map(|choice| [Flag, Integer, Nonce, Values(2), Popped, Listing][usize::from(choice % 6)]);
    let read = |piece_len: usize| {
        let (mut reader, mut found) = (ReplyReader::default(), Vec::new());
        for mut piece in input.chunks(piece_len) {
            found.extend(std::iter::from_fn(|| reader.feed(&shapes, &mut piece)));
            assert!(piece.is_empty());
        }
        (found, reader.into_partial())
    };
    for piece_len in [1, 7] {
        assert_eq!(read(piece_len), read(usize::MAX));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fields::TRUSTED_LEN;

    fn number(number: i64) -> Vec<u8> {
        number.to_le_bytes().into()
    }

    #[test]
    fn replies_read_alike_in_any_pieces() {
        let value = |text: &str| [number(text.len() as i64), text.into()].concat();
        let (shapes, bytes): (Vec<_>, Vec<_>) = [
            (Shape::Flag, vec![1]),
            (Shape::Nonce, vec![9; 4]),
            (Shape::Integer, number(-2)),
            (Shape::Values(2), [value("one"), value("")].concat()),
            (Shape::Popped, number(0)),
            (Shape::Popped, [number(5), value("item")].concat()),
            (Shape::Flag, vec![0]),
            (Shape::Listing, [number(2), value("a"), value("")].concat()),
        ]
        .into_iter()
        .unzip();
        let expected = || Replies {
            flags: vec![false, true],
            integers: vec![-2],
            values: ["one", "", "item", "a", ""].map(Bytes::from).into(),
        };
        let twice = bytes.concat().repeat(2);
        for piece_len in 1..=twice.len() {
            let (mut reader, mut found) = (ReplyReader::default(), Vec::new());
            for mut piece in twice.chunks(piece_len) {
                found.extend(std::iter::from_fn(|| reader.feed(&shapes, &mut piece)));
            }
            assert_eq!(found, [expected(), expected()], "in pieces of {piece_len}");
        }
    }

    #[test]
    fn a_length_alone_takes_little_memory() {
        let mut reader = ReplyReader::default();
        assert_eq!(
            reader.feed(
                &[Shape::Values(1)],
                &mut &[number(-1), vec![0]].concat()[..]
            ),
            None
        );
        assert!(reader.value.unwrap().bytes.capacity() <= TRUSTED_LEN);
    }
}
