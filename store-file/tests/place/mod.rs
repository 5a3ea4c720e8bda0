//! A path for a store, in a folder that is removed afterwards.

use std::path::PathBuf;
use std::sync::Arc;

use store_core::{Registry, Result, Store, StoreUrl};
use tempfile::TempDir;

pub const SCHEMES: [&str; 2] = ["file", "sqlite"];

pub fn registry() -> Registry {
    test_support::registry(&[store_file::register_file, store_file::register_sqlite])
}

pub struct Place {
    pub folder: TempDir,
    pub path: PathBuf,
    pub url: String,
}

impl Place {
    pub fn new(scheme: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("the st\u{f6}re");
        let url = format!("{scheme}://{}", path.display());
        Self { folder, path, url }
    }

    pub async fn try_open(&self, options: &str) -> Result<Arc<dyn Store>> {
        registry().open(&format!("{}?{options}", self.url)).await
    }

    /// Opens it as the command line does, with no write.
    #[allow(dead_code)] // Not every test program needs it.
    pub async fn visit(&self, options: &str) -> Arc<dyn Store> {
        let url: StoreUrl = format!("{}?{options}", self.url).parse().unwrap();
        registry().open_url(url.into_visitor()).await.unwrap()
    }

    pub async fn open(&self, options: &str) -> Arc<dyn Store> {
        self.try_open(options).await.unwrap()
    }
}
