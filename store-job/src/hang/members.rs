//! The ranks of a process group.

use serde::{Deserialize, Serialize};

/// Each run is a first rank, a step and a count, so the usual groups are one run in a job of any size.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Members(Vec<(u32, u32, u32)>);

impl Members {
    pub(crate) fn of(ranks: &[u32]) -> Self {
        let mut ranks = ranks.to_vec();
        ranks.sort_unstable();
        ranks.dedup();
        let mut runs = Vec::new();
        for rank in ranks {
            match runs.last_mut() {
                Some((first, step, count @ 1)) => (*step, *count) = (rank - *first, 2),
                Some((first, step, count)) if rank - *first - *step * (*count - 1) == *step => {
                    *count += 1
                }
                _ => runs.push((rank, 1, 1)),
            }
        }
        Self(runs)
    }

    /// One run, which is not empty.
    pub(crate) fn strided(first: u32, step: u32, count: u32) -> Self {
        Self(vec![(first, if count == 1 { 1 } else { step }, count)])
    }

    /// In order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|&(first, step, count)| {
            (first..u32::MAX)
                .step_by(step.max(1) as usize)
                .take(count as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_ranks_come_back_and_a_stride_is_one_run() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let ranks = Vec::from_iter((0..40).filter(|_| rng.bool()));
            assert_eq!(Vec::from_iter(Members::of(&ranks).iter()), ranks);
        }
        let strided = Vec::from_iter((3..80_000).step_by(8).rev());
        assert_eq!(Members::of(&strided), Members::strided(3, 8, 10_000));
    }
}
