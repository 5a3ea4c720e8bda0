//! The suite on both formats.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Mutex;

use conformance_tests::{Faults, Fixture, Hook, Limit, Suite};
use store_core::{Error, ErrorKind, Result, async_trait};
use test_support::ALL_CAPABILITIES;

struct FileFaults {
    folder: PathBuf,
    can_stall: bool,
    lock: Mutex<Option<File>>,
}

#[async_trait]
impl Faults for FileFaults {
    async fn cut_connections(&self) -> Result<()> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "a file has no connections",
        ))
    }

    async fn stall(&self) -> Result<()> {
        if !self.can_stall {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "no lock holds up SQLite's readers",
            ));
        }
        let file = File::open(self.folder.join("store")).unwrap();
        fs2::FileExt::lock_exclusive(&file).unwrap();
        *self.lock.lock().unwrap() = Some(file);
        Ok(())
    }

    async fn resume(&self) -> Result<()> {
        self.lock.lock().unwrap().take();
        Ok(())
    }

    async fn restart_empty(&self) -> Result<()> {
        for entry in self.folder.read_dir().unwrap() {
            std::fs::remove_file(entry.unwrap().path()).unwrap();
        }
        Ok(())
    }
}

fn suite(scheme: &'static str) -> Suite {
    Suite::new(scheme, move || async move {
        let folder = tempfile::tempdir().unwrap();
        let registry =
            test_support::registry(&[store_file::register_file, store_file::register_sqlite]);
        let url = format!("{scheme}://{}/store", folder.path().display());
        let faults = FileFaults {
            folder: folder.path().to_owned(),
            can_stall: scheme == "file",
            lock: Mutex::default(),
        };
        Ok(Fixture::from_url(registry, &url)?
            .with_faults(faults)
            .holding(folder))
    })
    .without_hooks(&[
        Hook::CutConnections,
        Hook::CutReplies,
        Hook::SilenceConnections,
    ])
    .without_limits(&[Limit::KeysPerCall])
}

fn main() -> std::process::ExitCode {
    conformance_tests::main([
        suite("file").expecting(&[
            "KeyCounting",
            "KeyDeletion",
            "KeyListing",
            "Appending",
            "PrefixDeletion",
        ]),
        suite("sqlite")
            .without_hooks(&[Hook::Stall])
            .expecting(&ALL_CAPABILITIES),
    ])
}
