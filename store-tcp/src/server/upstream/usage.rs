//! Reckons what a tenant keeps in the upstream, as a table in memory would count it.

use hashbrown::HashMap;
use store_proto::{Budget, Command, ENTRY_OVERHEAD, Fields, Refused, Reply};

use super::operations::OwnedCommand;

/// The digits of the longest counter.
const COUNTER_LEN: usize = 20;
/// A queue's mean item is written down again once it is off by one part in so many.
const TOLERANCE: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Queue {
    pub(super) len: usize,
    /// Of its items alone.
    pub(super) bytes: usize,
    /// The length of its mean item, as last written down.
    pub(super) noted: Option<usize>,
}

impl Queue {
    fn cost(&self, name: &[u8]) -> usize {
        let overhead = ENTRY_OVERHEAD.saturating_mul(self.len.saturating_add(1));
        (name.len().saturating_add(self.bytes)).saturating_add(overhead)
    }
}

#[derive(Debug)]
pub(super) struct Usage {
    pub(super) budget: Budget,
    /// The length of each value.
    keys: HashMap<Box<[u8]>, usize>,
    queues: HashMap<Box<[u8]>, Queue>,
}

fn key_cost(key: &[u8], len: Option<usize>) -> usize {
    len.map_or(0, |len| key.len() + len + ENTRY_OVERHEAD)
}

impl Usage {
    pub(super) fn new(share: usize) -> Self {
        Self {
            budget: Budget::new(share),
            keys: HashMap::new(),
            queues: HashMap::new(),
        }
    }

    /// `None` deletes it.
    pub(super) fn set_key(&mut self, key: &[u8], len: Option<usize>) {
        let before = match len {
            Some(len) => self.keys.insert(key.into(), len),
            None => self.keys.remove(key),
        };
        (self.budget).resize(key, key_cost(key, before), key_cost(key, len));
    }

    pub(super) fn queue(&self, name: &[u8]) -> Queue {
        self.queues.get(name).copied().unwrap_or_default()
    }

    pub(super) fn set_queue(&mut self, name: &[u8], queue: Queue) {
        let before = self.queues.insert(name.into(), queue);
        let before = before.map_or(0, |before| before.cost(name));
        self.budget.resize(name, before, queue.cost(name));
    }

    /// Counts a command's growth before it is sent, so that many at once cannot pass the quota together. For a push,
    /// it gives the length of the queue's mean item, if that is to be written down.
    pub(super) fn charge(&mut self, command: &OwnedCommand) -> Result<Option<usize>, Refused> {
        let len = |key: &[u8]| self.keys.get(key).copied();
        let written = match command {
            Command::Set(pairs) => {
                let mut fields = Fields(pairs);
                Vec::from_iter(std::iter::from_fn(|| {
                    Some((fields.next()?, fields.next()?.len()))
                }))
            }
            Command::Append(key, bytes) => vec![(&key[..], len(key).unwrap_or(0) + bytes.len())],
            Command::CompareSet(key, _, desired) => vec![(&key[..], desired.len())],
            Command::Add(key, _) | Command::Barrier(key, _) => {
                vec![(&key[..], len(key).unwrap_or(COUNTER_LEN))]
            }
            Command::Push(queue, item) => return self.push(queue, item.len()),
            _ => Vec::new(),
        };
        let growth = |&(key, new): &(&[u8], usize)| {
            key_cost(key, Some(new)).saturating_sub(key_cost(key, len(key)))
        };
        let keys = written.iter().map(|(key, _)| *key);
        self.budget.admit(keys, written.iter().map(growth).sum())?;
        (written.into_iter()).for_each(|(key, len)| self.set_key(key, Some(len)));
        Ok(None)
    }

    fn push(&mut self, name: &[u8], len: usize) -> Result<Option<usize>, Refused> {
        (self.budget).admit([name], name.len() + len + 2 * ENTRY_OVERHEAD)?;
        let mut queue = self.queue(name);
        (queue.len, queue.bytes) = (queue.len + 1, queue.bytes + len);
        let mean = queue.bytes / queue.len;
        let is_off = |noted: usize| noted.abs_diff(mean) > (mean + ENTRY_OVERHEAD) / TOLERANCE;
        let to_note = queue.noted.is_none_or(is_off).then_some(mean);
        queue.noted = to_note.or(queue.noted);
        self.set_queue(name, queue);
        Ok(to_note)
    }

    /// Takes in what only the reply tells.
    pub(super) fn settle(&mut self, command: &OwnedCommand, reply: &Reply) {
        match (command, reply) {
            (Command::CompareSet(key, ..), Reply::Value(after)) => {
                self.set_key(key, after.as_ref().map(|after| after.len()));
            }
            (Command::Delete(key), _) => self.set_key(key, None),
            (Command::DeletePrefix(prefix, _), _) => {
                for (key, len) in self.keys.extract_if(|key, _| key.starts_with(prefix)) {
                    self.budget.resize(&key, key_cost(&key, Some(len)), 0);
                }
                // An emptied queue's note stays until the next count, and so must still cost something.
                let queues = self.queues.iter_mut();
                for (name, queue) in queues.filter(|(name, _)| name.starts_with(prefix)) {
                    let before = std::mem::take(queue).cost(name);
                    self.budget.resize(name, before, queue.cost(name));
                }
            }
            (Command::Pop(name), Reply::Popped { item, .. })
                if self.queues.contains_key(&**name) =>
            {
                let mut queue = self.queue(name);
                (queue.len, queue.bytes) = match item {
                    Some(item) if queue.len > 1 => {
                        (queue.len - 1, queue.bytes.saturating_sub(item.len()))
                    }
                    _ => (0, 0),
                };
                self.set_queue(name, queue);
            }
            _ => {}
        }
    }
}
