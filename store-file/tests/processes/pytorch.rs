//! PyTorch's FileStore and ours, on one file at the same time.

use std::io::Write;
use std::path::PathBuf;

use store_core::{KeyDeletion, StoreExt};
use test_support::{Process, Torch, patiently};

use crate::place::Place;
use crate::{races, worker};

/// A Python that runs each line it is told, with `FileStore` and `path` at hand.
struct Python(Process);

impl Python {
    fn start(python: PathBuf, place: &Place) -> Self {
        let mut python = Self(Process::spawn(
            Torch(python).script("file_stores.py").arg(&place.path),
        ));
        python.run("pass");
        python
    }

    fn run(&mut self, line: &str) {
        self.0.say(line);
        assert_eq!(self.0.next_line(), "done");
    }
}

pub fn one_counter(python: PathBuf) {
    let place = Place::new("file");
    let mut workers = Vec::new();
    for _ in 0..2 {
        let mut script = Torch(python.clone()).script("file_counter.py");
        workers.push(Process::spawn(script.arg(&place.path).arg("5")));
    }
    for _ in 0..3 {
        let mut worker = worker::spawn("count", &format!("{}?world_size=5", place.url), 5);
        worker.say("go");
        workers.push(worker);
    }
    races::assert_exact(workers, 5 * 200);
    assert!(!place.path.exists());
}

pub fn shared_keys(python: PathBuf) {
    let place = Place::new("file");
    let mut python = Python::start(python, &place);
    patiently(async {
        let store = place.open("").await;
        python.0.say(
            "s = FileStore(path); s.set('a//\\xe9', b'\\0\\xff'); assert s.get('ours') == b''",
        );
        assert_eq!(store.get("a//\u{e9}").await.unwrap(), &b"\0\xff"[..]);
        store
            .multi_set(&[("doomed", b"1"), ("ours", b"")])
            .await
            .unwrap();
        assert_eq!(python.0.next_line(), "done");

        let deletion = store.capability::<dyn KeyDeletion>().unwrap();
        assert!(deletion.delete_key("doomed").await.unwrap());
        python.run("assert not s.check(['doomed']); s.delete_key('ours')");
        assert_eq!(store.try_get("ours").await.unwrap(), None);

        // PyTorch would spin for ever on this.
        let mut file = std::fs::File::options()
            .append(true)
            .open(&place.path)
            .unwrap();
        file.write_all(b"\x02\0\0\0/k\xff").unwrap();
        store.add("n", 41).await.unwrap();
        python.run("assert s.add('n', 1) == 42");
    });
}

/// Seeded orders of opening and closing, with each handle on either side, against PyTorch alone.
pub fn removal(python: PathBuf) {
    let place = Place::new("file");
    let alone = place.folder.path().join("alone");
    let mut python = Python::start(python, &place);
    python.run(&format!("alone = {alone:?}; handles = {{}}"));
    let mut removals = 0;
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let world_size = rng.i32(0..4);
        let (options, world_size) = match world_size {
            0 => (String::new(), -1),
            size => (format!("world_size={size}"), size),
        };
        let mut turns = [0, 0, 1, 1, 2, 2];
        rng.shuffle(&mut turns);
        patiently(async {
            let mut open = [None, None, None];
            for n in turns {
                match open[n].take() {
                    None => {
                        python.run(&format!("handles[{n}, 0] = FileStore(alone, {world_size})"));
                        open[n] = Some(if rng.bool() {
                            Some(place.open(&options).await)
                        } else {
                            python.run(&format!("handles[{n}, 1] = FileStore(path, {world_size})"));
                            None
                        });
                    }
                    Some(ours) => {
                        python.run(&format!("del handles[{n}, 0]"));
                        match ours {
                            Some(store) => store.close().await.unwrap(),
                            None => python.run(&format!("del handles[{n}, 1]")),
                        }
                    }
                }
                assert_eq!(
                    std::fs::read(&place.path).ok(),
                    std::fs::read(&alone).ok(),
                    "seed {seed}"
                );
                removals += usize::from(!alone.exists());
            }
        });
        let _ = [&alone, &place.path].map(std::fs::remove_file);
    }
    assert!(removals > 10);
}
