//! The statements on leases. A write reads the clock within its transaction, and so under the lock.

use store_core::Leases;
use store_core::backend::LeaseClaim;

use super::clock::Clock;
use super::database::{Database, bounds};
use super::schema::LEASE_TABLE;
use crate::engine::Attempt;

pub(super) struct LeaseTable<'a> {
    db: &'a Database,
    clock: &'a Clock,
}

impl<'a> LeaseTable<'a> {
    pub(super) fn new(db: &'a Database, clock: &'a Clock) -> Self {
        Self { db, clock }
    }

    fn exists(&self) -> Attempt<bool> {
        let sql = "SELECT 1 FROM sqlite_schema WHERE name = 'leases'";
        Ok(self.db.first::<i64>(sql, [])?.is_some())
    }

    /// The boot ids in the table, each with whether it is of this boot. The query steps through the index.
    fn boots(&self) -> Attempt<Vec<(String, bool)>> {
        let sql = "SELECT boot FROM leases WHERE boot > ? ORDER BY boot LIMIT 1";
        let mut boots = Vec::<(String, bool)>::new();
        while let Some(boot) = self
            .db
            .first::<String>(sql, [boots.last().map_or("", |last| &last.0)])?
        {
            let is_live = self.db.is_live(&boot)?;
            boots.push((boot, is_live));
        }
        Ok(boots)
    }

    pub(super) fn acquire(&self, claim: &LeaseClaim) -> Attempt<Option<u64>> {
        for sql in LEASE_TABLE {
            self.db.execute(sql, [])?;
        }
        for (boot, is_live) in self.boots()? {
            let ended_by = if is_live { self.clock.now() } else { i64::MAX };
            let sql = "DELETE FROM leases WHERE boot = ? AND expiry <= ?";
            self.db.execute(sql, (boot, ended_by))?;
        }
        // A token is at least the time in microseconds, so that it also grows in a file that replaces this one.
        let sql = "INSERT INTO leases (name, value, holder, boot, expiry, token) VALUES (?, ?, ?, ?, ?, max(
                       coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'leases'), 0) + 1,
                       CAST(unixepoch('subsec') * 1000000 AS INTEGER)))
                   ON CONFLICT (name) DO UPDATE SET expiry = excluded.expiry
                   WHERE holder = excluded.holder RETURNING token";
        let (name, holder) = (claim.name.as_bytes(), claim.holder as i64);
        let expiry = self.clock.now() + claim.ttl.as_nanos() as i64;
        let token = self.db.first(
            sql,
            (name, &claim.value[..], holder, &*self.clock.boot, expiry),
        )?;
        Ok(token.map(i64::unsigned_abs))
    }

    pub(super) fn renew(&self, claim: &LeaseClaim) -> Attempt<bool> {
        let sql =
            "UPDATE leases SET expiry = ?3 + ?4 WHERE name = ?1 AND holder = ?2 AND expiry > ?3";
        let (name, holder) = (claim.name.as_bytes(), claim.holder as i64);
        let ttl = claim.ttl.as_nanos() as i64;
        Ok(self
            .db
            .execute(sql, (name, holder, self.clock.now(), ttl))?
            > 0)
    }

    pub(super) fn release(&self, claim: &LeaseClaim) -> Attempt<()> {
        if self.exists()? {
            let sql = "DELETE FROM leases WHERE name = ? AND holder = ?";
            self.db
                .execute(sql, (claim.name.as_bytes(), claim.holder as i64))?;
        }
        Ok(())
    }

    pub(super) fn list(&self, prefix: &str) -> Attempt<Leases> {
        // The clock is read before the snapshot is fixed. Otherwise a lease that was renewed since could seem over.
        let now = self.clock.now();
        if !self.exists()? {
            return Ok(Leases::new(prefix, []));
        }
        // The `+` keeps SQLite to the index of names.
        let sql = "SELECT name, token, value FROM leases
                   WHERE name >= ? AND name < ? AND +boot = ? AND expiry > ?";
        let ((first, past), mut rows) = (bounds(prefix), Vec::<(Vec<u8>, i64, Vec<u8>)>::new());
        for (boot, _) in self.boots()?.iter().filter(|(_, is_live)| *is_live) {
            rows.extend(self.db.rows::<(_, _, _)>(sql, (first, &past, boot, now))?);
        }
        let held = rows.into_iter().filter_map(|(name, token, value)| {
            Some((
                String::from_utf8(name).ok()?,
                token.unsigned_abs(),
                value.into(),
            ))
        });
        Ok(Leases::new(prefix, held))
    }
}
