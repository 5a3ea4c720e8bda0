/// Counts the connections that have done the handshake, so that a port scanner holds up nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::server) struct ClientCounts {
    pub(in crate::server) connected: usize,
    /// Those that did not leave of their own accord, and have not been replaced.
    pub(in crate::server) cut_off: usize,
}

impl ClientCounts {
    pub(super) fn arrived(&mut self) {
        self.connected += 1;
        self.cut_off = self.cut_off.saturating_sub(1);
    }

    pub(super) fn left(&mut self, was_cut_off: bool) {
        self.connected -= 1;
        self.cut_off += usize::from(was_cut_off);
    }
}
