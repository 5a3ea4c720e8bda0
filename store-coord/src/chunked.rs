//! Values of any length, split over a head at `key` and chunks at `key+1`, `key+2` and so on.
//!
//! The head is written last and deleted first, so a value is whole while it has one. Chunks are
//! written upwards and deleted downwards, so whatever a dead process left can be found from the first.

use std::time::Duration;

use store_core::{Bytes, ErrorKind, Result, Store, StoreExt};

use crate::errors::corrupt;
use crate::keys::{KEYS_PER_LOOKUP, first_wins, run_all};

/// Keeps each request short, whatever the store would take.
const LONGEST_CHUNK: usize = 4 << 20;

pub(crate) fn chunk_key(key: &str, chunk: u32) -> String {
    format!("{key}+{chunk}")
}

/// The most bytes of a value that a chunk or a head takes.
pub(crate) fn chunk_len(store: &dyn Store) -> usize {
    let limit = store.info().limits().max_value_len.unwrap_or(usize::MAX);
    limit.min(LONGEST_CHUNK).saturating_sub(4).max(1)
}

/// The keys that one task has begun to write, in that order.
#[derive(Default)]
pub(crate) struct Written(Vec<String>);

impl Written {
    /// Stores a value. The head has the number of chunks, and the first bytes.
    pub(crate) async fn write(&mut self, store: &dyn Store, key: &str, value: &[u8]) -> Result<()> {
        let head = self.write_chunks(store, key, value).await?;
        store.set(key, &head).await
    }

    /// Stores a value unless there is one, and gives the one that stands, if that is still there. Two
    /// processes that write chunks at the same time can mix them.
    pub(crate) async fn write_first(
        &mut self,
        store: &dyn Store,
        key: &str,
        value: Bytes,
    ) -> Result<Option<Bytes>> {
        if value.len() > chunk_len(store) && store.check(&[key]).await? {
            return read(store, key).await;
        }
        let head = self.write_chunks(store, key, &value).await?;
        match first_wins(store, key, &head).await? {
            winner if winner == head => Ok(Some(value)),
            winner => read_rest(store, key, winner).await,
        }
    }

    /// Gives the head, which is still to be written.
    async fn write_chunks(
        &mut self,
        store: &dyn Store,
        key: &str,
        value: &[u8],
    ) -> Result<Vec<u8>> {
        let chunk_len = chunk_len(store);
        let (first, rest) = value.split_at(value.len().min(chunk_len));
        let chunks = rest.chunks(chunk_len);
        let head = [&(chunks.len() as u32).to_le_bytes(), first].concat();
        for (key, bytes) in (1..).map(|chunk| chunk_key(key, chunk)).zip(chunks) {
            self.note(&key);
            store.set(&key, bytes).await?;
        }
        self.note(key);
        Ok(head)
    }

    fn note(&mut self, key: &str) {
        if !self.0.iter().any(|noted| noted == key) {
            self.0.push(key.to_owned());
        }
    }

    pub(crate) fn append(&mut self, mut later: Self) {
        self.0.append(&mut later.0);
    }

    /// Deletes these keys if the store can. After a failure, the next call goes on from there.
    pub(crate) async fn remove(&mut self, store: &dyn Store) -> Result<()> {
        while let Some(key) = self.0.last() {
            if let Some(store) = store.as_key_deletion() {
                store.delete_key(key).await?;
            }
            self.0.pop();
        }
        Ok(())
    }
}

pub(crate) async fn write(store: &dyn Store, key: &str, value: &[u8]) -> Result<()> {
    Written::default().write(store, key, value).await
}

/// The whole of a value, given its head, or `None` if it has been deleted since.
pub(crate) async fn read_rest(store: &dyn Store, key: &str, head: Bytes) -> Result<Option<Bytes>> {
    let chunks = u32::from_le_bytes(*head.first_chunk().ok_or_else(corrupt)?);
    if chunks == 0 {
        return Ok(Some(head.slice(4..)));
    }
    let mut value = head[4..].to_vec();
    for chunk in 1..=chunks {
        match store.try_get(&chunk_key(key, chunk)).await? {
            Some(bytes) => value.extend(bytes),
            None if store.check(&[key]).await? => return Err(corrupt()),
            None => return Ok(None),
        }
    }
    Ok(Some(value.into()))
}

/// Waits for a value, with no deadline.
pub(crate) async fn wait_for(store: &dyn Store, key: &str) -> Result<Bytes> {
    loop {
        let mut heads = store.multi_get_for(&[key], Duration::MAX).await?;
        if let Some(value) = read_rest(store, key, heads.pop().ok_or_else(corrupt)?).await? {
            return Ok(value);
        }
    }
}

pub(crate) async fn read(store: &dyn Store, key: &str) -> Result<Option<Bytes>> {
    match store.try_get(key).await? {
        Some(head) => read_rest(store, key, head).await,
        None => Ok(None),
    }
}

/// Deletes whatever is there of these values, if the store can. A value that is not there costs no
/// request of its own.
pub(crate) async fn remove(
    store: &dyn Store,
    mut keys: impl Iterator<Item = String> + Send,
) -> Result<()> {
    let Some(deletion) = store.as_key_deletion() else {
        return Ok(());
    };
    loop {
        let mut batch = Vec::new();
        for key in keys.by_ref().take(KEYS_PER_LOOKUP / 2) {
            let first_chunk = chunk_key(&key, 1);
            batch.extend([key, first_chunk]);
        }
        if batch.is_empty() {
            return Ok(());
        }
        let absent = match store.absent(&batch).await {
            // The store is too slow to say, so any of the keys may be there.
            Err(error) if error.kind() == ErrorKind::Timeout => Default::default(),
            absent => absent?,
        };
        let removals = batch.chunks(2).map(|pair| {
            let (key, has_chunks) = (&pair[0], !absent.contains(&pair[1]));
            let has_head = !absent.contains(key);
            async move {
                if has_head {
                    deletion.delete_key(key).await?;
                }
                let mut chunks = 0;
                while has_chunks && store.check(&[&chunk_key(key, chunks + 1)]).await? {
                    chunks += 1;
                }
                for chunk in (1..=chunks).rev() {
                    deletion.delete_key(&chunk_key(key, chunk)).await?;
                }
                Ok(())
            }
        });
        run_all(removals.collect()).await?;
    }
}
