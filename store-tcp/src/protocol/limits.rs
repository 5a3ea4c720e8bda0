/// The sizes past which a server hangs up. `usize::MAX` stands for no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WireLimits {
    pub(crate) key_len: usize,
    pub(crate) value_len: usize,
    pub(crate) keys: usize,
    pub(crate) request_len: usize,
}

impl WireLimits {
    pub(crate) const PYTORCH: Self = Self {
        key_len: 8192,
        value_len: 8 << 20,
        keys: 131_072,
        request_len: usize::MAX,
    };
    pub(crate) const NONE: Self = Self {
        key_len: usize::MAX,
        value_len: usize::MAX,
        keys: usize::MAX,
        request_len: usize::MAX,
    };
}
