//! The two forms of a stored record: JSON, and byte strings behind their lengths.

use serde::Serialize;
use serde::de::DeserializeOwned;
use store_core::{Bytes, Result};

use crate::errors::corrupt;

pub(crate) fn to_json(record: &impl Serialize) -> Vec<u8> {
    // These records have no map with odd keys, which is all that can fail.
    serde_json::to_vec(record).unwrap_or_default()
}

pub(crate) fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| corrupt().with_source(cause))
}

/// Joins byte strings, each behind its length.
pub(crate) fn pack<F: AsRef<[u8]>>(fields: impl IntoIterator<Item = F>) -> Vec<u8> {
    let mut packed = Vec::new();
    for field in fields {
        packed.extend((field.as_ref().len() as u64).to_le_bytes());
        packed.extend(field.as_ref());
    }
    packed
}

pub(crate) fn unpack(packed: Bytes) -> Result<Vec<Bytes>> {
    // The fields are sliced in a second pass, because each slice is an atomic operation, behind which reading would stall.
    let (mut fields, mut rest) = (Vec::new(), &packed[..]);
    while !rest.is_empty() {
        let (len, after_len) = rest.split_first_chunk().ok_or_else(corrupt)?;
        let len = usize::try_from(u64::from_le_bytes(*len)).map_err(|_| corrupt())?;
        rest = after_len.get(len..).ok_or_else(corrupt)?;
        let start = packed.len() - after_len.len();
        fields.push(start..start + len);
    }
    Ok(fields
        .into_iter()
        .map(|field| packed.slice(field))
        .collect())
}
