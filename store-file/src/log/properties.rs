//! What must hold of the log's reader for any bytes. Property tests and the fuzzer share it.

use std::collections::BTreeMap;

use super::records::{self, Contents, REFCOUNT, Tail};

/// As a handle reads a file that had the length `split` when it first looked.
fn read(log: &[u8], split: usize) -> (Contents, Tail) {
    let (mut contents, mut tail) = (Contents::default(), Tail::None);
    for end in [split, log.len()] {
        let unread = &log[contents.len as usize..end];
        // A small buffer makes records end both inside it and beyond it.
        let buffered = std::io::BufReader::with_capacity(log.len() - split + 1, unread);
        tail = (contents.replay(buffered, unread.len() as u64, |_| {}))
            .expect("it reads only what is there");
    }
    (contents, tail)
}

fn pairs(Contents { values, .. }: &Contents) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let pair = |key: &[u8]| Some((key.to_vec(), values.get(key)?.to_vec()));
    values.keys().filter_map(pair).collect()
}

/// Reading in two steps gives what reading at once does, and cutting off a tail loses no whole record.
pub fn check(bytes: &[u8]) {
    let mut marked = Vec::new();
    records::encode(&mut marked, REFCOUNT, "", b"1");
    marked.extend(bytes);
    for log in [bytes, &marked] {
        let (whole, tail) = read(log, 0);
        let (kept, rest) = log.split_at(whole.len as usize);
        assert_eq!(tail == Tail::None, rest.is_empty());
        assert!(
            tail != Tail::Torn || whole.refcount.is_some() || marked.starts_with(log),
            "it would cut a file that is no store"
        );
        records::ends_in_record(rest);
        let (truncated, truncated_tail) = read(kept, 0);
        assert_eq!(
            (pairs(&truncated), truncated_tail),
            (pairs(&whole), Tail::None)
        );
        for split in 0..log.len() {
            let (stepwise, stepwise_tail) = read(log, split);
            assert_eq!(
                (pairs(&stepwise), stepwise.len, &stepwise_tail),
                (pairs(&whole), whole.len, &tail)
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::records::{DELETED_KEY, KEY};
    use super::*;

    /// A key, and its value or its deletion.
    fn writes() -> impl Strategy<Value = Vec<(String, Option<Vec<u8>>)>> {
        vec(
            (
                "[a/\u{e9}-]{0,2}",
                proptest::option::of(vec(any::<u8>(), 0..9)),
            ),
            1..8,
        )
    }

    fn encode(log: &mut Vec<u8>, (key, value): &(String, Option<Vec<u8>>)) {
        let name_prefix = if value.is_some() { KEY } else { DELETED_KEY };
        records::encode(log, name_prefix, key, value.as_deref().unwrap_or_default());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_log_cut_anywhere_gives_its_whole_records(writes in writes()) {
            let (mut log, mut model) = (Vec::new(), BTreeMap::new());
            records::encode(&mut log, REFCOUNT, "", b"1");
            for write in &writes {
                let start = log.len();
                encode(&mut log, write);
                for cut in start..log.len() {
                    let (contents, tail) = read(&log[..cut], 0);
                    prop_assert_eq!(&pairs(&contents), &model);
                    prop_assert_eq!(tail, if cut == start { Tail::None } else { Tail::Torn });
                }
                match write.clone() {
                    (key, Some(value)) => model.insert(key.into_bytes(), value),
                    (key, None) => model.remove(key.as_bytes()),
                };
            }
        }

        #[test]
        fn a_damaged_log_is_read_alike_in_steps(writes in writes(), place: usize, byte: u8) {
            let mut log = Vec::new();
            writes.iter().for_each(|write| encode(&mut log, write));
            let place = place % log.len();
            log[place] = byte;
            check(&log);
        }
    }
}
