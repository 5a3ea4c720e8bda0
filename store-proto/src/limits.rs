/// The sizes past which a server hangs up. `usize::MAX` stands for no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WireLimits {
    /// The bytes of a key.
    pub key_len: usize,
    /// The bytes of a value.
    pub value_len: usize,
    /// The keys of a request.
    pub keys: usize,
    /// The bytes of a request.
    pub request_len: usize,
}

impl WireLimits {
    /// Those of PyTorch's libuv server.
    pub const PYTORCH: Self = Self {
        key_len: 8192,
        value_len: 8 << 20,
        keys: 131_072,
        request_len: usize::MAX,
    };
    /// Those of PyTorch's legacy server.
    pub const NONE: Self = Self {
        key_len: usize::MAX,
        value_len: usize::MAX,
        keys: usize::MAX,
        request_len: usize::MAX,
    };
}
