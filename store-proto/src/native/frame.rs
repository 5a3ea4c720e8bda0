//! A frame is two lengths, a header and a body.
//!
//! Keys and values are in the body, as they are in PyTorch's protocol, and not in the header. So neither
//! end copies them to encode or decode them, and both protocols send a large value from the same place.

use bytes::Bytes;
use prost::Message;

use crate::fields::{Fields, SIZE_LEN};

const LONGEST_HEADER: usize = 64 << 10;
/// Of the header in four bytes, and of the body in eight.
const LENGTHS: usize = 12;
/// In a reply, this length stands for a key that has no value.
pub const MISSING: u64 = u64::MAX;

/// Why some bytes are no frame. Nothing after them can be trusted, so the connection ends.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)] // The messages explain them.
pub enum BadFrame {
    #[error("a frame announced a header of {0} bytes, past the limit of {LONGEST_HEADER}")]
    LongHeader(u32),
    #[error("a frame's header is damaged: {0}")]
    Header(#[from] prost::DecodeError),
    #[error("the strings in a frame do not add up to its length")]
    Body,
    #[error("a frame came outside a session, or began a second one")]
    OutOfTurn,
}

/// What comes before the body.
#[derive(Debug)]
pub(crate) struct Head<H> {
    pub header: H,
    pub len: usize,
    pub body_len: u64,
}

impl<H: Message + Default> Head<H> {
    /// The one at the start of `input`, or `None` if more bytes are needed.
    pub fn parse(input: &[u8]) -> Result<Option<Self>, BadFrame> {
        let Some((header_len, rest)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let header_len = u32::from_le_bytes(*header_len);
        if header_len as usize > LONGEST_HEADER {
            return Err(BadFrame::LongHeader(header_len));
        }
        let Some((body_len, rest)) = rest.split_first_chunk() else {
            return Ok(None);
        };
        let Some(header) = rest.get(..header_len as usize) else {
            return Ok(None);
        };
        Ok(Some(Self {
            len: LENGTHS + header.len(),
            header: H::decode(header)?,
            body_len: u64::from_le_bytes(*body_len),
        }))
    }
}

/// Writes what comes before a body of `body_len` bytes.
pub fn head(header: &impl Message, body_len: usize, out: &mut Vec<u8>) {
    out.extend((header.encoded_len() as u32).to_le_bytes());
    out.extend((body_len as u64).to_le_bytes());
    // It fails only for lack of room, and a vector grows.
    let _ = header.encode(out);
}

/// The body of a request.
pub fn fields(body: &[u8]) -> Result<Fields<'_>, BadFrame> {
    let mut rest = Fields(body);
    rest.by_ref().for_each(drop);
    rest.0
        .is_empty()
        .then_some(Fields(body))
        .ok_or(BadFrame::Body)
}

/// The body of a reply. The values share its memory.
pub fn values(mut body: Bytes) -> Result<Vec<Option<Bytes>>, BadFrame> {
    let mut values = Vec::new();
    while !body.is_empty() {
        let (len, rest) = body.split_first_chunk().ok_or(BadFrame::Body)?;
        let (value, taken) = match u64::from_le_bytes(*len) {
            MISSING => (None, 0),
            len if len <= rest.len() as u64 => (Some(&rest[..len as usize]), len as usize),
            _ => return Err(BadFrame::Body),
        };
        values.push(value.map(|value| body.slice_ref(value)));
        bytes::Buf::advance(&mut body, SIZE_LEN + taken);
    }
    Ok(values)
}
