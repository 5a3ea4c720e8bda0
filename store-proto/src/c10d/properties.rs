//! What must hold of the decoder for any bytes. Property tests and the fuzzer share it.

use super::{DecodeError, Decoder, MAGIC, Request};
use crate::WireLimits;

/// Small, so that inputs reach both sides of each.
const LIMITS: WireLimits = WireLimits {
    key_len: 8,
    value_len: 24,
    keys: 4,
    request_len: 100,
};

/// The requests in `input`, and how it ends, if it arrives in pieces that end at `ends`.
fn decode(
    input: &[u8],
    ends: impl Iterator<Item = usize>,
) -> (Vec<Request<'_>>, Result<usize, DecodeError>) {
    let (mut decoder, mut requests, mut used) = (Decoder::default(), Vec::new(), 0);
    for end in ends.chain([input.len()]) {
        loop {
            match decoder.decode(&input[used..end], &LIMITS) {
                Ok(Some((request, len))) => {
                    assert!((1..=LIMITS.request_len).contains(&len));
                    requests.push(request);
                    used += len;
                }
                Ok(None) => {
                    break assert!(end - used < LIMITS.request_len, "it waits past the limit");
                }
                Err(error) => return (requests, Err(error)),
            }
        }
    }
    (requests, Ok(used))
}

/// Where the bytes are split makes no difference, with or without a handshake before them.
pub fn check(bytes: &[u8]) {
    for input in [bytes, &[&[0], &MAGIC.to_le_bytes()[..], bytes].concat()] {
        let whole = decode(input, std::iter::empty());
        assert_eq!(decode(input, 0..input.len()), whole);
        for split in 0..input.len() {
            assert_eq!(
                decode(input, std::iter::once(split)),
                whole,
                "split at {split}"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::c10d::Opcode;

    /// The fields of each opcode after VALIDATE: key, value, integer, nonce, and lists of keys or pairs.
    const LAYOUTS: [&str; 18] = [
        "kv", "kvv", "k", "ki", "K", "K", "", "k", "kv", "K", "P", "", "n", "kv", "k", "k", "",
        "ki",
    ];

    /// A request's bytes, and the byte strings in it.
    fn request() -> impl Strategy<Value = (Vec<u8>, Vec<Vec<u8>>)> {
        (
            0..LAYOUTS.len(),
            vec(vec(any::<u8>(), 0..=6), 6),
            0..=3_usize,
            any::<i64>(),
        )
            .prop_map(|(index, strings, count, number)| {
                let mut bytes = vec![Opcode::ALL[index + 1] as u8];
                let (mut unused, mut used) = (strings.into_iter(), Vec::new());
                for field in LAYOUTS[index].chars() {
                    let (head, strings) = match field {
                        'i' => (number.to_le_bytes().to_vec(), 0),
                        'n' => (b"ping".to_vec(), 0),
                        'K' => ((count as u64).to_le_bytes().to_vec(), count),
                        'P' => ((count as u64).to_le_bytes().to_vec(), 2 * count),
                        _ => (Vec::new(), 1),
                    };
                    bytes.extend(head);
                    for string in unused.by_ref().take(strings) {
                        bytes.extend((string.len() as u64).to_le_bytes().iter().chain(&string));
                        used.push(string);
                    }
                }
                (bytes, used)
            })
    }

    fn strings(request: Request<'_>) -> Vec<&[u8]> {
        use crate::Command::*;
        let Request::Command(command) = request else {
            return Vec::new();
        };
        match command {
            Append(key, value) | Push(key, value) => vec![key, value],
            CompareSet(key, expected, desired) => vec![key, expected, desired],
            Add(key, _) | Delete(key) | Pop(key) | QueueLen(key) | Barrier(key, _) => vec![key],
            Check(list) | Wait(list) | Get(list) | Set(list) => list.collect(),
            _ => Vec::new(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn requests_come_out_as_they_went_in_at_every_split(requests in vec(request(), 0..5)) {
            let (bytes, expected): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
            check(&bytes.concat());
            let input = [&[0], &MAGIC.to_le_bytes()[..], &bytes.concat()].concat();
            let (decoded, end) = decode(&input, std::iter::empty());
            prop_assert_eq!(end, Ok(input.len()));
            prop_assert_eq!(Vec::from_iter(decoded.into_iter().skip(1).map(strings)), expected);
        }

        #[test]
        fn damaged_requests_end_alike_at_every_split(requests in vec(request(), 1..4), place: usize, byte: u8) {
            let mut bytes = Vec::from_iter(requests.into_iter().flat_map(|(bytes, _)| bytes));
            let place = place % bytes.len();
            bytes[place] = byte;
            check(&bytes);
        }
    }
}
