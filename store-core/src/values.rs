use crate::{Error, ErrorKind, Result};

/// The sum that [`Store::add`](crate::Store::add) stores and returns, given the `current` value of
/// `key`.
///
/// ```
/// use store_core::backend::add_to_counter;
///
/// assert_eq!(add_to_counter("n", Some(b"-7"), 2).unwrap(), -5);
/// assert!(add_to_counter("n", Some(b"007"), 2).is_err());
/// ```
pub fn add_to_counter(key: &str, current: Option<&[u8]>, delta: i64) -> Result<i64> {
    let count = match current {
        Some(value) => parse_counter(value).ok_or_else(|| not_an_integer(key))?,
        None => 0,
    };
    count.checked_add(delta).ok_or_else(|| {
        let message = format!("adding {delta} to {count} at {key:?} overflows a 64-bit integer");
        Error::new(ErrorKind::NotAnInteger, message)
    })
}

fn parse_counter(value: &[u8]) -> Option<i64> {
    match value {
        b"0" | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => {
            str::from_utf8(value).ok()?.parse().ok()
        }
        _ => None,
    }
}

/// The error of an `add` to a key whose value is no counter.
pub fn not_an_integer(key: &str) -> Error {
    let message = format!("cannot add to {key:?}: its value is not a 64-bit decimal integer");
    Error::new(ErrorKind::NotAnInteger, message)
}

/// Whether [`Store::compare_set`](crate::Store::compare_set) writes, given the `current` value.
pub fn compare_matches(current: Option<&[u8]>, expected: &[u8]) -> bool {
    current.unwrap_or_default() == expected
}
