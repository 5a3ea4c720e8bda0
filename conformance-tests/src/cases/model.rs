//! Seeded random calls on several handles, each checked against a plain map.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;

use super::prelude::*;
use crate::Deviation;

cases! { "model":
    random_calls_agree_with_a_map: Linearizable,
}

const SEEDS: u64 = 4;
const STEPS: usize = 300;
const VALUES: [&str; 8] = ["", "0", "7", "-3", "x", " 1", "\0", "9223372036854775807"];
const DELTAS: [i64; 6] = [0, 1, -1, 1000, i64::MAX, i64::MIN];

#[derive(Default)]
struct Model {
    values: BTreeMap<String, String>,
    queue: VecDeque<&'static str>,
}

async fn random_calls_agree_with_a_map(cx: &Context) -> Verdict {
    let handles = cx.handles(3).await?;
    let mut model = Model::default();
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let keys = numbered(&format!("{seed}/"), 12);
        for step in 0..STEPS {
            let store = &handles[rng.usize(..handles.len())];
            // New keys come into play all along, so that missing ones are met without deletion too.
            let keys = &keys[..2 + step * 10 / STEPS];
            if let Err(Stop::Failed(how)) = model.step(cx, store, keys, &mut rng).await {
                return Err(Stop::Failed(format!("seed {seed}, step {step}: {how}")));
            }
        }
    }
    while let Some(item) = model.queue.pop_front() {
        ensure_eq!(need::<dyn Queues>(&handles[0])?.queue_pop("q").await?, item);
    }
    Ok(())
}

impl Model {
    /// A step that draws a capability which the store lacks is skipped.
    async fn step(
        &mut self,
        cx: &Context,
        store: &Handle,
        keys: &[String],
        rng: &mut Rng,
    ) -> Verdict {
        let [key, other] = [(); 2].map(|()| keys[rng.usize(..keys.len())].as_str());
        let [value, second] = [(); 2].map(|()| VALUES[rng.usize(..VALUES.len())]);
        let current = self.values.get(key).cloned();
        match rng.u8(..13) {
            0 => {
                store.set(key, value.as_bytes()).await?;
                self.put(key, value);
            }
            1 => {
                let pairs = [(key, value.as_bytes()), (other, second.as_bytes())];
                store.multi_set(&pairs).await?;
                self.put(key, value);
                self.put(other, second);
            }
            2 => {
                let delta = DELTAS[rng.usize(..DELTAS.len())];
                let sum = expected_sum(cx, current.as_deref(), delta);
                let added = store.add(key, delta).await.map_err(|error| error.kind());
                ensure_eq!(
                    added,
                    sum.ok_or(ErrorKind::NotAnInteger),
                    "{current:?} + {delta}"
                );
                sum.inspect(|sum| self.put(key, &sum.to_string()));
            }
            3 | 4 => {
                let matching = current.unwrap_or_default();
                let expected = if rng.bool() { &matching } else { second };
                if expected == matching {
                    self.put(key, value);
                }
                let after = store.compare_set(key, expected.as_bytes(), value.as_bytes());
                ensure_eq!(after.await?, self.get(key));
            }
            5 => {
                let both = self.get(key).zip(self.get(other)).map(|(a, b)| vec![a, b]);
                ensure_eq!(store.check(&[key, other]).await?, both.is_some());
                let read = store.multi_get_for(&[key, other], Duration::ZERO).await;
                ensure_eq!(
                    read.map_err(|error| error.kind()),
                    both.ok_or(ErrorKind::Timeout)
                );
            }
            6 | 7 => {
                let existed = need::<dyn KeyDeletion>(store)?.delete_key(key).await?;
                ensure_eq!(existed, self.values.remove(key).is_some());
            }
            8 => {
                need::<dyn Appending>(store)?
                    .append(key, value.as_bytes())
                    .await?;
                self.put(key, &(current.unwrap_or_default() + value));
            }
            9 => {
                let count = need::<dyn KeyCounting>(store)?.num_keys().await?;
                ensure_eq!(count, self.values.len() as u64);
            }
            10 => {
                let listed = need::<dyn KeyListing>(store)?.list_keys(key).await?;
                let matching = self.values.keys().filter(|known| known.starts_with(key));
                ensure_eq!(listed, Vec::from_iter(matching.cloned()));
            }
            11 => {
                need::<dyn Queues>(store)?
                    .queue_push("q", value.as_bytes())
                    .await?;
                self.queue.push_back(value);
            }
            _ => {
                let queues = need::<dyn Queues>(store)?;
                ensure_eq!(queues.queue_len("q").await?, self.queue.len() as u64);
                ensure_eq!(
                    queues.queue_try_pop("q").await?,
                    self.queue.pop_front().and_then(some)
                );
            }
        }
        ensure_eq!(store.try_get(key).await?, self.get(key));
        Ok(())
    }

    fn get(&self, key: &str) -> Option<Bytes> {
        self.values.get(key).and_then(some)
    }

    fn put(&mut self, key: &str, value: &str) {
        self.values.insert(key.to_owned(), value.to_owned());
    }
}

/// Written apart from the backends' own parsers, so that it can disagree with them.
fn expected_sum(cx: &Context, current: Option<&str>, delta: i64) -> Option<i64> {
    let text = current.unwrap_or("0");
    let count: i64 = if cx.deviates(Deviation::LenientIntegers) {
        let text = text.trim_start();
        let mut ends = text.char_indices().skip(1);
        let end = ends.find(|(_, c)| !c.is_ascii_digit());
        text[..end.map_or(text.len(), |(at, _)| at)].parse().ok()?
    } else {
        text.parse().ok().filter(|n: &i64| n.to_string() == text)?
    };
    match cx.deviates(Deviation::WrappingAdd) {
        true => Some(count.wrapping_add(delta)),
        false => count.checked_add(delta),
    }
}
