use std::ops::RangeInclusive;
use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyRange};

use crate::arguments::{Timeout, is_text, wrong_type};
use crate::call::{Reply, Work};
use crate::errors::invalid;
use crate::session::Session;
use crate::store::StoreArgument;

/// The most ranges of consecutive items that one call takes. An iterable may be far longer than memory.
const MOST_RANGES: usize = 1 << 24;
const ITEMS_BETWEEN_SIGNAL_CHECKS: usize = 1 << 16;

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct Ledger {
    ledger: rankstore::Ledger,
    session: Arc<Session>,
}

impl Ledger {
    fn made_by<W: Work<rankstore::Ledger>>(
        py: Python<'_>,
        store: &StoreArgument<'_>,
        make: impl FnOnce(Arc<dyn rankstore::Store>) -> W + Send + 'static,
    ) -> Reply {
        store.call_in_session(py, |session| async {
            let ledger = make(Arc::clone(&session.store)).await?;
            Ok(Self { ledger, session })
        })
    }
}

fn options(ttl: Option<Timeout>) -> rankstore::LedgerOptions {
    match ttl {
        Some(Timeout(ttl)) => rankstore::Ledger::options().with_ttl(ttl),
        None => rankstore::Ledger::options(),
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        if self.session.is_inherited() {
            // Dropping the last clone would wake a task of the parent's runtime.
            std::mem::forget(self.ledger.clone());
        }
    }
}

#[pymethods]
impl Ledger {
    #[staticmethod]
    #[pyo3(signature = (store, name, items, *, ttl=None))]
    fn start(
        py: Python<'_>,
        store: StoreArgument<'_>,
        name: String,
        items: u64,
        ttl: Option<Timeout>,
    ) -> Reply {
        Self::made_by(py, &store, move |store| async move {
            options(ttl).start(store, &name, items).await
        })
    }

    #[staticmethod]
    #[pyo3(signature = (store, name, checkpoint, *, ttl=None))]
    fn resume(
        py: Python<'_>,
        store: StoreArgument<'_>,
        name: String,
        checkpoint: &Bound<'_, PyAny>,
        ttl: Option<Timeout>,
    ) -> Reply {
        let expected = "checkpoint must be the dict that checkpoint() gave";
        if !checkpoint.is_instance_of::<PyDict>() {
            return Err(wrong_type(expected, checkpoint));
        }
        let text: String = (py.import("json")?.call_method1("dumps", (checkpoint,)))
            .map_err(|cause| PyTypeError::new_err(format!("{expected}: {}", cause.value(py))))?
            .extract()?;
        let checkpoint = serde_json::from_str(&text)
            .map_err(|cause| invalid(py, format!("this is no usable checkpoint: {cause}")))?;
        Self::made_by(py, &store, move |store| async move {
            options(ttl).resume(store, &name, &checkpoint).await
        })
    }

    #[staticmethod]
    fn join(py: Python<'_>, store: StoreArgument<'_>, name: String) -> Reply {
        Self::made_by(py, &store, move |store| async move {
            rankstore::Ledger::join(store, &name).await
        })
    }

    #[getter]
    fn items(&self) -> u64 {
        self.ledger.items()
    }

    #[pyo3(signature = (count=1))]
    fn claim(&self, py: Python<'_>, count: usize) -> Reply {
        let ledger = self.ledger.clone();
        (self.session.runner).call(py, async move { ledger.claim(count).await })
    }

    fn finish(&self, py: Python<'_>, items: &Bound<'_, PyAny>) -> Reply {
        let (ranges, ledger) = (ranges_of(items, self.ledger.items())?, self.ledger.clone());
        (self.session.runner).perform(py, async move { ledger.finish_ranges(ranges).await })
    }

    fn release(&self, py: Python<'_>, items: &Bound<'_, PyAny>) -> Reply {
        let (ranges, ledger) = (ranges_of(items, self.ledger.items())?, self.ledger.clone());
        (self.session.runner).perform(py, async move { ledger.release_ranges(ranges).await })
    }

    fn close(&self, py: Python<'_>) -> Reply {
        let ledger = self.ledger.clone();
        (self.session.runner).perform(py, async move { ledger.close().await })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        kind: Option<Py<PyAny>>,
        _value: Py<PyAny>,
        _traceback: Py<PyAny>,
    ) -> Reply {
        if kind.is_none() || self.session.is_inherited() {
            return self.close(py);
        }
        // Items that are not given back in time come back after the ttl.
        let ledger = self.ledger.clone();
        (self.session.runner).leave_block(py, true, async move { ledger.close().await })
    }

    fn checkpoint(&self, py: Python<'_>) -> Reply {
        let ledger = self.ledger.clone();
        let reading = async move { ledger.checkpoint().await };
        self.session
            .runner
            .call_then(py, reading, |py, checkpoint| {
                let text = serde_json::to_string(&checkpoint)
                    .map_err(|cause| invalid(py, cause.to_string()))?;
                Ok(py.import("json")?.call_method1("loads", (text,))?.unbind())
            })
    }
}

/// Gathers `items` into ranges. The first item that is not below `end` is given alone, for the ledger
/// to refuse.
fn ranges_of(items: &Bound<'_, PyAny>, end: u64) -> PyResult<Vec<RangeInclusive<u64>>> {
    let py = items.py();
    let too_many = || {
        let message = format!(
            "one call takes at most {MOST_RANGES} ranges of consecutive items; give them in batches"
        );
        Err(invalid(py, message))
    };
    if items.is_instance_of::<PyRange>() && items.is_truthy()? {
        let (first, last): (u64, u64) = (
            items.get_item(0)?.extract()?,
            items.get_item(-1)?.extract()?,
        );
        let (low, high) = (first.min(last), first.max(last));
        if high >= end {
            return Ok(vec![high..=high]);
        }
        match items.len()? {
            len if len as u64 == high - low + 1 => return Ok(vec![low..=high]),
            len if len > MOST_RANGES => return too_many(),
            _ => {}
        }
    }
    let each = (items.try_iter().ok().filter(|_| !is_text(items)))
        .ok_or_else(|| wrong_type("items must be a list or another iterable of ints", items))?;
    let mut ranges: Vec<RangeInclusive<u64>> = Vec::new();
    for (index, item) in each.enumerate() {
        let item = index_of(&item?)?;
        if item >= end {
            return Ok(vec![item..=item]);
        }
        if !ranges
            .last_mut()
            .is_some_and(|last| try_extend(last, &(item..=item)))
        {
            ranges.push(item..=item);
        }
        if ranges.len() == 2 * MOST_RANGES && merge(&mut ranges) > MOST_RANGES {
            return too_many();
        }
        if index % ITEMS_BETWEEN_SIGNAL_CHECKS == 0 {
            py.check_signals()?;
        }
    }
    if merge(&mut ranges) > MOST_RANGES {
        return too_many();
    }
    Ok(ranges)
}

fn index_of(item: &Bound<'_, PyAny>) -> PyResult<u64> {
    let mistake = || wrong_type("each of items must be an int", item);
    // A mask would finish the items 0 and 1.
    if item.is_instance_of::<PyBool>() {
        return Err(mistake());
    }
    item.extract().map_err(
        |error: PyErr| match error.is_instance_of::<PyTypeError>(item.py()) {
            true => mistake(),
            false => error,
        },
    )
}

/// Extends `range` by `next`, if that starts within it or right after it.
fn try_extend(range: &mut RangeInclusive<u64>, next: &RangeInclusive<u64>) -> bool {
    let touches = (*range.start()..=range.end() + 1).contains(next.start());
    if touches {
        *range = *range.start()..=*range.end().max(next.end());
    }
    touches
}

/// Merges the ranges that touch, and gives how many remain.
fn merge(ranges: &mut Vec<RangeInclusive<u64>>) -> usize {
    ranges.sort_unstable_by_key(|range| *range.start());
    ranges.dedup_by(|next, range| try_extend(range, next));
    ranges.len()
}
