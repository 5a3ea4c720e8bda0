//! What an agent says through its seat in one attempt.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use store_coord::supervised::Speaker;

use crate::report::Note;
use crate::run::Statement;

/// Its clones speak for the same seat.
#[derive(Clone, Debug)]
pub(crate) struct Voice {
    speaker: Speaker,
    said: Arc<Mutex<(Note, Statement)>>,
}

impl Voice {
    pub(crate) fn new(speaker: Speaker, statement: Statement) -> Self {
        speaker.set_statement(json!(statement));
        Self {
            speaker,
            said: Arc::new(Mutex::new((Note::default(), statement))),
        }
    }

    /// Changes what outsiders read.
    pub(crate) fn note(&self, change: impl FnOnce(&mut Note)) {
        let (note, _) = &mut *self.said.lock();
        change(note);
        self.speaker.set_note(json!(note));
    }

    /// Changes what the watcher is told.
    pub(crate) fn state(&self, change: impl FnOnce(&mut Statement)) {
        let (_, statement) = &mut *self.said.lock();
        change(statement);
        self.speaker.set_statement(json!(statement));
    }

    pub(crate) fn abort(&self, reason: &str) {
        self.speaker.abort(reason);
    }
}
