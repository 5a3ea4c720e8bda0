//! Tells by its name which membership or job a key or a lease is of. The layouts are `store-coord`'s and `store-job`'s.

/// Before the length of a membership's name, and the name.
const MEMBERSHIP: &[u8] = b"membership/v1/";
/// In place of that length, for the key that says which generation is the latest.
const RECORD: &[u8] = b"record/";
/// Before the id of a job, in the key that says how its attempts have ended.
const HISTORY: &[u8] = b"torchrun/history/";
/// Before the id of a job, in the name of its membership.
const JOB: &[u8] = b"torchrun/";
/// After the id of a job, in the prefix that its workers get for keys of their own.
const ATTEMPT: &[u8] = b"/attempt-";

fn find(part: &[u8], key: &[u8]) -> Option<usize> {
    key.windows(part.len()).position(|window| window == part)
}

/// Gives what the keys of that job's workers start with, in all attempts.
pub(super) fn workers_prefix(key: &[u8]) -> Option<&[u8]> {
    Some(&key[..find(ATTEMPT, key)? + ATTEMPT.len()])
}

/// Gives what the leases of that membership start with.
pub(super) fn membership_of(key: &[u8]) -> Option<Box<[u8]>> {
    let around = |part: &[u8]| {
        let start = find(part, key)?;
        Some((&key[..start], &key[start + part.len()..]))
    };
    let (prefix, name) = match around(MEMBERSHIP) {
        Some((prefix, rest)) => (prefix, name_in(rest)?.to_vec()),
        None => around(HISTORY).map(|(prefix, id)| (prefix, [JOB, id].concat()))?,
    };
    let len = format!("{}/", name.len());
    Some(
        [prefix, MEMBERSHIP, len.as_bytes(), &name, b"/"]
            .concat()
            .into(),
    )
}

fn name_in(rest: &[u8]) -> Option<&[u8]> {
    rest.strip_prefix(RECORD).or_else(|| {
        let (len, after) = rest.split_at(rest.iter().position(|byte| *byte == b'/')?);
        after[1..].get(..str::from_utf8(len).ok()?.parse::<usize>().ok()?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_keys_of_a_job_are_of_one_membership() {
        let job = "/a/membership/v1/10/torchrun/7/";
        for key in [
            "/a/membership/v1/10/torchrun/7/alive/node",
            "/a/membership/v1/10/torchrun/7/1/2/store/membership/v1/1/b/key",
            "/a/membership/v1/record/torchrun/7",
            "/a/torchrun/history/7",
        ] {
            assert_eq!(membership_of(key.as_bytes()), Some(job.as_bytes().into()));
        }
        for key in [
            "/a/b",
            "membership/v1/",
            "membership/v1/9/short",
            "membership/v1/99999999999999999999999/",
        ] {
            assert_eq!(membership_of(key.as_bytes()), None);
        }
    }
}
