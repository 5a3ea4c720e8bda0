use std::sync::Arc;
use std::time::Duration;

use store_core::Result;

use super::launcher::from_launcher;
use crate::errors::invalid;

/// More ranks would not fit a store's calls.
const LARGEST_WORLD: u32 = 1 << 24;

/// Who is about to join a [`Group`](crate::Group), and on what terms.
#[derive(Clone)]
pub struct Member {
    pub(super) rank: u32,
    pub(super) world_size: u32,
    pub(super) timeout: Option<Duration>,
    pub(super) on_progress: Option<Arc<dyn Fn(u32) + Send + Sync>>,
}

impl Member {
    /// Fails unless `rank` is below `world_size`.
    pub fn new(rank: u32, world_size: u32) -> Result<Self> {
        if !(1..=LARGEST_WORLD).contains(&world_size) {
            return Err(invalid(format!(
                "the world size is {world_size}, but must be from 1 to {LARGEST_WORLD}"
            )));
        }
        if rank >= world_size {
            return Err(invalid(format!(
                "rank {rank} is out of range: with world size {world_size}, ranks run from 0 to {}",
                world_size - 1
            )));
        }
        Ok(Self {
            rank,
            world_size,
            timeout: None,
            on_progress: None,
        })
    }

    /// From the first launcher that has set both of its variables:
    ///
    /// | Launcher | Rank | World size |
    /// |---|---|---|
    /// | torchrun | `RANK` | `WORLD_SIZE` |
    /// | Open MPI | `OMPI_COMM_WORLD_RANK` | `OMPI_COMM_WORLD_SIZE` |
    /// | MPICH, Intel MPI | `PMI_RANK` | `PMI_SIZE` |
    /// | MVAPICH | `MV2_COMM_WORLD_RANK` | `MV2_COMM_WORLD_SIZE` |
    /// | Slurm | `SLURM_PROCID` | `SLURM_NTASKS` |
    ///
    /// It fails if an earlier launcher's variable is set alone and has another value.
    pub fn from_env() -> Result<Self> {
        Self::or_env(None, None)
    }

    /// As [`from_env`](Self::from_env), for whichever is not given.
    pub fn or_env(rank: Option<u32>, world_size: Option<u32>) -> Result<Self> {
        let [rank, world_size] = from_launcher([rank, world_size])?;
        Self::new(rank, world_size)
    }

    /// The deadline of joining and of each call. The default is the store's.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// During a long wait, `report` is told every second how many ranks have arrived.
    #[must_use]
    pub fn with_progress(mut self, report: impl Fn(u32) + Send + Sync + 'static) -> Self {
        self.on_progress = Some(Arc::new(report));
        self
    }

    /// This process's number.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> u32 {
        self.world_size
    }
}

impl std::fmt::Debug for Member {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Member({} of {})", self.rank, self.world_size)
    }
}
