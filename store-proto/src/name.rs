//! Looks a name up without a call to `memcmp`, which costs more than comparing a short name does.

use hashbrown::Equivalent;

/// It hashes as its bytes do.
#[derive(Hash)]
pub(crate) struct Name<'a>(pub(crate) &'a [u8]);

impl<Stored: AsRef<[u8]>> Equivalent<Stored> for Name<'_> {
    #[inline]
    fn equivalent(&self, stored: &Stored) -> bool {
        let (name, stored) = (self.0, stored.as_ref());
        name.len() == stored.len()
            && match name.len() {
                8..=16 => have_same_ends::<8>(name, stored),
                17..=32 => have_same_ends::<16>(name, stored),
                _ => name == stored,
            }
    }
}

#[inline]
fn have_same_ends<const LEN: usize>(one: &[u8], other: &[u8]) -> bool {
    one.first_chunk::<LEN>() == other.first_chunk() && one.last_chunk::<LEN>() == other.last_chunk()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_and_the_length_tell_names_apart() {
        for len in 0..70 {
            let name = vec![b'a'; len];
            assert!(Name(&name).equivalent(&name));
            assert!(!Name(&name).equivalent(&vec![b'a'; len + 1]));
            for place in 0..len {
                let mut other = name.clone();
                other[place] = b'b';
                assert!(!Name(&name).equivalent(&other), "byte {place} of {len}");
            }
        }
    }
}
