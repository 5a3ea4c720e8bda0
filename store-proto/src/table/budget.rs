//! The memory that data may take, and the reserves by which others go on once one job has used that up.
//!
//! Past its share, data grows only on loan. A loan belongs to a namespace, and may be no larger than what it
//! leaves of its reserve. So the job that has filled the store takes half of one, and the next a quarter.
//! A dozen would leave nothing, so each membership that was running also has a part that no other can take.

use hashbrown::{HashMap, HashSet};

use super::memberships::{membership_of, workers_prefix};
use crate::names::top_level;
use crate::refusal::Refused;

/// Roughly what a key, a queue or an item takes beside its bytes.
pub const ENTRY_OVERHEAD: usize = 160;
/// Each reserve for keys and queues is one part in so many of their share, on top of it.
const DATA_RESERVE: usize = 64;
/// Leases have a far smaller share, of which a job's members may take much.
const LEASE_RESERVE: usize = 8;

/// They are apart, since a job that writes under ever new names empties the one that those lead to.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Reserve {
    /// For the memberships that had a member before the store was full.
    Running,
    NewMemberships,
    Others,
}

/// Counts the memory of keys, queues or leases, and says whether more fits.
#[derive(Debug)]
pub struct Budget {
    share: usize,
    reserve_parts: usize,
    used: usize,
    /// Empty while the data is within its share.
    loans: HashMap<Box<[u8]>, usize>,
    /// By [`Reserve`], and without the memberships' own parts.
    lent: [usize; 3],
    /// Those of [`Reserve::Running`]. It does not change while there are loans.
    running: HashSet<Box<[u8]>>,
    /// How many of `running` had members when they were last asked.
    last_running: usize,
}

impl Budget {
    /// For keys and queues that may take `share` bytes.
    pub fn new(share: usize) -> Self {
        Self {
            share,
            reserve_parts: DATA_RESERVE,
            used: 0,
            loans: HashMap::new(),
            lent: [0; 3],
            running: HashSet::new(),
            last_running: 0,
        }
    }

    pub(super) fn for_leases(share: usize) -> Self {
        Self {
            reserve_parts: LEASE_RESERVE,
            ..Self::new(share)
        }
    }

    /// What is stored stays, also if it is more.
    pub(crate) fn set_share(&mut self, share: usize) {
        self.share = share;
        self.forgive_if_within_share();
        let (own, _) = self.terms(Reserve::Running);
        let loans = (self.loans.iter()).filter(|(borrower, _)| self.running.contains(*borrower));
        self.lent[Reserve::Running as usize] =
            loans.map(|(_, loan)| loan.saturating_sub(own)).sum();
    }

    /// The bytes that are counted.
    #[inline]
    pub fn used(&self) -> usize {
        self.used
    }

    /// Whether so much more needs no loan.
    #[inline]
    pub(crate) fn has_room(&self, growth: usize) -> bool {
        self.used.saturating_add(growth) <= self.share
    }

    /// Notes that `lease` is held. `has_members` tells of any membership.
    pub(super) fn note_lease(&mut self, lease: &[u8], has_members: impl Fn(&[u8]) -> bool) {
        if self.used > self.share {
            return;
        }
        self.running.extend(membership_of(lease));
        if self.running.len() > 2 * self.last_running {
            self.running.retain(|membership| has_members(membership));
            self.last_running = self.running.len();
        }
    }

    /// What each borrower from `reserve` has for itself, and what they all share.
    fn terms(&self, reserve: Reserve) -> (usize, usize) {
        let whole = self.share / self.reserve_parts;
        match reserve {
            Reserve::Running => (whole / 2 / self.running.len().max(1), whole / 2),
            Reserve::NewMemberships | Reserve::Others => (0, whole),
        }
    }

    /// A membership is one namespace under any prefix, and so are a job's workers. Other names go by their first part.
    fn namespace(&self, name: &[u8]) -> (Reserve, Box<[u8]>) {
        match membership_of(name) {
            Some(membership) if self.running.contains(&membership) => {
                (Reserve::Running, membership)
            }
            Some(membership) => (Reserve::NewMemberships, membership),
            None => {
                let prefix = workers_prefix(name).or_else(|| top_level(name));
                (Reserve::Others, prefix.unwrap_or_default().into())
            }
        }
    }

    /// Whether a write may add `growth` bytes in all to these `names`.
    pub fn admit<'a>(
        &self,
        names: impl IntoIterator<Item = &'a [u8]>,
        growth: usize,
    ) -> Result<(), Refused> {
        let wanted = growth.min((self.used.saturating_add(growth)).saturating_sub(self.share));
        let may_borrow = |name| {
            let (reserve, namespace) = self.namespace(name);
            let (own, shared) = self.terms(reserve);
            let loan = self.loans.get(&namespace).copied().unwrap_or(0);
            let [old, new] = [loan, loan + wanted].map(|loan| loan.saturating_sub(own));
            new == 0 || new + (self.lent[reserve as usize] - old + new) <= shared
        };
        if wanted == 0 || names.into_iter().all(may_borrow) {
            return Ok(());
        }
        Err(Refused::full(format_args!(
            "data past {} bytes",
            self.share
        )))
    }

    /// What `name` takes has changed.
    #[inline]
    pub fn resize(&mut self, name: &[u8], before: usize, after: usize) {
        self.used = self.used - before + after;
        if self.used > self.share || !self.loans.is_empty() {
            self.settle(name, before, after);
        }
    }

    #[cold]
    fn settle(&mut self, name: &[u8], before: usize, after: usize) {
        let (reserve, namespace) = self.namespace(name);
        let old = self.loans.remove(&namespace).unwrap_or(0);
        let new = match after.checked_sub(before) {
            Some(growth) => old + growth.min(self.used.saturating_sub(self.share)),
            None => old.saturating_sub(before - after),
        };
        let ((own, _), lent) = (self.terms(reserve), &mut self.lent[reserve as usize]);
        *lent = *lent - old.saturating_sub(own) + new.saturating_sub(own);
        if new > 0 {
            self.loans.insert(namespace, new);
        }
        self.forgive_if_within_share();
    }

    fn forgive_if_within_share(&mut self) {
        if self.used <= self.share {
            (self.loans, self.lent) = Default::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARE: usize = 64 << 20;

    fn write(budget: &mut Budget, name: &str, len: usize) -> bool {
        let is_admitted = budget.admit([name.as_bytes()], len).is_ok();
        if is_admitted {
            budget.resize(name.as_bytes(), 0, len);
        }
        is_admitted
    }

    fn filled_by(name: impl Fn(usize) -> String) -> Budget {
        fill(Budget::new(SHARE), name)
    }

    fn fill(mut budget: Budget, name: impl Fn(usize) -> String) -> Budget {
        let mut names = (0..).map(name);
        for len in [1 << 20, 1 << 10, 1] {
            while write(&mut budget, &names.next().unwrap(), len) {}
        }
        assert!((SHARE..SHARE + SHARE / DATA_RESERVE + 1).contains(&budget.used()));
        budget
    }

    #[test]
    fn whatever_names_a_job_fills_the_store_with_a_membership_goes_on() {
        let hogs: [fn(usize) -> String; 5] = [
            |_| "/backlog".into(),
            |n| format!("/key-{n}"),
            |n| format!("/step-{n}/loss"),
            |n| format!("/team/job-1/attempt-1/{n}"),
            |n| format!("/team/membership/v1/14/torchrun/job-1/1/{n}/store/key"),
        ];
        for hog in hogs {
            let (budget, name) = (
                &mut filled_by(hog),
                "/team/membership/v1/14/torchrun/job-2/1/2/seat/0",
            );
            // What a generation has deleted, the next can take again.
            for _ in 0..100 {
                assert!(write(budget, name, 100 << 10), "{}", hog(0));
                budget.resize(name.as_bytes(), 100 << 10, 0);
            }
            assert!(!write(budget, &hog(0), 1 << 10));
        }
    }

    fn key(membership: &str) -> String {
        format!("/membership/v1/{}/{membership}/key", membership.len())
    }

    #[test]
    fn ever_new_memberships_leave_room_for_those_that_were_running() {
        let (mut budget, job) = (Budget::new(SHARE), key("job"));
        for name in ["job", "gone", "gone too", "and this"] {
            budget.note_lease(key(name).as_bytes(), |it| job.as_bytes().starts_with(it));
        }
        assert!(budget.running.len() <= 2);
        let budget = &mut fill(budget, |n| key(&format!("trial-{n}")));
        budget.note_lease(key("late").as_bytes(), |_| true);
        assert!(!write(budget, &key("late"), 1 << 10));
        assert!(write(budget, &job, 400 << 10));
    }

    #[test]
    fn running_memberships_that_take_all_they_can_leave_another_its_part() {
        let mut budget = Budget::new(SHARE);
        let keys = Vec::from_iter((0..32).map(|n| key(&n.to_string())));
        (keys.iter()).for_each(|key| budget.note_lease(key.as_bytes(), |_| true));
        let (job, trials) = keys.split_first().unwrap();
        for trial in trials {
            budget = fill(budget, |_| trial.clone());
        }
        assert!(write(&mut budget, job, 16 << 10) && !write(&mut budget, job, 1 << 10));

        // A lower quota makes the own parts smaller, and loans are still paid back.
        budget.set_share(SHARE / 2);
        budget.resize(job.as_bytes(), 16 << 10, 0);
        assert!(write(&mut budget, job, 8 << 10) && !write(&mut budget, job, 1));
    }

    #[test]
    fn another_prefix_goes_on_but_cannot_fill_the_store_further() {
        let budget = &mut filled_by(|n| format!("/busy/{n}/key"));
        assert!(write(budget, "/quiet/key", 100 << 10) && write(budget, "/flat", 10 << 10));
        assert!(!write(budget, "/quiet/other", 300 << 10));
        assert!(budget.admit([&b"/new/a"[..], b"/busy/a"], 2).is_err());
        budget.resize(b"/busy/0/key", 2 << 20, 0);
        assert!(budget.loans.is_empty() && write(budget, "/busy/again", 1 << 20));
    }

    #[test]
    fn a_name_of_no_membership_goes_by_its_job_or_its_first_part() {
        for (name, expected) in [
            ("/a/b/c", "/a/"),
            ("/a", ""),
            ("/a/job/attempt-1/b/attempt-2", "/a/job/attempt-"),
        ] {
            let namespace = Budget::new(SHARE).namespace(name.as_bytes());
            assert_eq!(namespace, (Reserve::Others, expected.as_bytes().into()));
        }
    }
}
