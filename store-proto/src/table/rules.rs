use std::time::SystemTime;

/// Gives the sum for a key, its value and a delta, or else the reason that there is none.
type Add = fn(&[u8], Option<&[u8]>, i64) -> Result<i64, String>;

/// What differs from one table to another.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// How a counter is read, and what happens when it overflows.
    pub add: Add,
    /// The longest value that appending may make.
    pub max_value_len: usize,
    /// The share of memory for keys, values and queues, as a [`Budget`](super::Budget) means it.
    pub max_data: usize,
    /// A value that is at least this long is reported when it leaves the store.
    pub report_removals_from: usize,
    /// Every lease's token is higher. See [`token_floor`].
    pub token_floor: u64,
}

/// For a table that starts at `now`: the microseconds since 1970. No earlier table granted a lease in
/// each microsecond of its life, so tokens grow across a restart unless the clock goes back.
pub fn token_floor(now: SystemTime) -> u64 {
    (now.duration_since(SystemTime::UNIX_EPOCH)).map_or(0, |since| since.as_micros() as u64)
}
