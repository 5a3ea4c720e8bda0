//! The tables that handles share by name.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::table::SharedTable;

static TABLES: Mutex<BTreeMap<String, Weak<SharedTable>>> = Mutex::new(BTreeMap::new());

pub(crate) fn table(name: &str) -> Arc<SharedTable> {
    let mut tables = TABLES.lock();
    if let Some(table) = tables.get(name).and_then(Weak::upgrade) {
        return table;
    }
    tables.retain(|_, table| table.strong_count() > 0);
    let table = Arc::default();
    tables.insert(name.to_owned(), Arc::downgrade(&table));
    table
}
