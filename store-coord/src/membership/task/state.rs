use std::sync::Arc;

use store_core::{Error, ErrorKind, Store};
use tokio::time::Instant;

use crate::membership::keys::Keys;
use crate::membership::log::Entry;
use crate::membership::record::{Seat, Stored, new_id};
use crate::membership::settings::Settings;
use crate::membership::state::{Place, Shared};
use crate::membership::watcher::Watcher;
use crate::parts::{Liveness, Observer};

pub(in crate::membership) struct Task {
    pub(super) id: String,
    pub(super) settings: Settings,
    pub(super) keys: Keys,
    pub(super) shared: Arc<Shared>,
    pub(super) liveness: Liveness,
    pub(super) observer: Observer,
    pub(super) watcher: Option<Watcher>,
    /// The latest record that it has seen, once it has found one that it agrees with.
    pub(super) known: Option<Stored>,
    pub(super) last_loss: Option<Instant>,
    pub(super) place: Option<Arc<Place>>,
    /// The list in which it has last looked for itself.
    pub(super) examined: String,
    /// The last generation whose keys it has deleted itself.
    pub(super) swept: u64,
    /// Its latest entry in the log, with that one's key.
    pub(super) entry: Option<(String, Entry)>,
    /// Its seat as it should be, and whether the store has that.
    pub(super) seat: Option<(Seat, bool)>,
}

/// Whether trying again could help.
pub(super) fn may_pass(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), Timeout | Unreachable | ConnectionLost | Io)
}

impl Task {
    pub(in crate::membership) fn new(
        store: Arc<dyn Store>,
        settings: Settings,
        shared: Arc<Shared>,
    ) -> Self {
        let keys = Keys::new(&settings.name);
        Self {
            id: new_id(),
            liveness: Liveness::new(store, keys.alive(), settings.ttl),
            settings,
            keys,
            shared,
            observer: Observer::default(),
            watcher: None,
            known: None,
            last_loss: None,
            place: None,
            examined: String::new(),
            swept: 0,
            entry: None,
            seat: None,
        }
    }

    pub(super) fn store(&self) -> &dyn Store {
        &*self.liveness.store
    }
}
