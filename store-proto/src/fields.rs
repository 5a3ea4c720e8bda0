/// The bytes of the length before each string, in both protocols.
pub const SIZE_LEN: usize = size_of::<u64>();
/// Memory is set aside for this much of a value on the sender's word. The rest grows as it arrives.
pub(crate) const TRUSTED_LEN: usize = 2 << 20;

/// Byte strings, each behind its length in eight bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Iterator for Fields<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (len, rest) = self.0.split_first_chunk()?;
        let len = usize::try_from(u64::from_le_bytes(*len)).ok()?;
        let (field, rest) = rest.split_at_checked(len)?;
        self.0 = rest;
        Some(field)
    }
}

/// Moves as much of `input` to `value` as that lacks of `len`.
pub(crate) fn fill(value: &mut Vec<u8>, len: usize, input: &mut &[u8]) {
    let missing = len - value.len();
    let (piece, rest) = input.split_at(missing.min(input.len()));
    if value.capacity() < value.len() + piece.len() {
        let step = TRUSTED_LEN.max(value.len()).max(piece.len());
        value.reserve_exact(step.min(missing));
    }
    value.extend_from_slice(piece);
    *input = rest;
}
