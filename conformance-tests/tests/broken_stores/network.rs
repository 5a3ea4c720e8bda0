//! Fault hooks for stores in memory, which ask here what has befallen them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use conformance_tests::Faults;
use parking_lot::Mutex;
use store_core::{Result, async_trait};
use tokio::sync::{oneshot, watch};

const REPLY_LEN: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Network {
    pub cuts: Arc<AtomicU32>,
    pub silencings: Arc<AtomicU32>,
    pub restarts: watch::Sender<u32>,
    pub is_stalled: watch::Sender<bool>,
    reply_cut: Arc<Mutex<Option<oneshot::Sender<()>>>>,
}

impl Network {
    /// Whether the reply to the present call is cut short.
    pub fn cuts_reply(&self) -> bool {
        let waiting = self.reply_cut.lock().take();
        waiting.is_some_and(|hook| hook.send(()).is_ok())
    }

    pub async fn until_flowing(&self) {
        let mut is_stalled = self.is_stalled.subscribe();
        drop(is_stalled.wait_for(|is_stalled| !is_stalled).await);
    }
}

#[async_trait]
impl Faults for Network {
    async fn cut_connections(&self) -> Result<()> {
        self.cuts.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn stall(&self) -> Result<()> {
        self.is_stalled.send_replace(true);
        Ok(())
    }

    async fn resume(&self) -> Result<()> {
        self.is_stalled.send_replace(false);
        Ok(())
    }

    async fn restart_empty(&self) -> Result<()> {
        self.restarts.send_modify(|restarts| *restarts += 1);
        Ok(())
    }

    async fn cut_replies_after(&self, len: usize) -> Result<()> {
        if len >= REPLY_LEN {
            return std::future::pending().await;
        }
        let (hook, cut) = oneshot::channel();
        *self.reply_cut.lock() = Some(hook);
        cut.await.unwrap();
        Ok(())
    }

    async fn silence_connections(&self) -> Result<()> {
        self.silencings.fetch_add(1, SeqCst);
        Ok(())
    }
}
