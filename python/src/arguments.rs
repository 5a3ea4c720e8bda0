//! What Python callers may pass, and what they get back.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyByteArray, PyBytes, PyFloat, PyInt, PyMemoryView, PyString};

use crate::errors::invalid;

pub(crate) enum Value {
    Text(PyBackedStr),
    Bytes(PyBackedBytes),
}

impl std::ops::Deref for Value {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl<'py> FromPyObject<'_, 'py> for Value {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyString>() {
            Ok(Self::Text(value.extract()?))
        } else if value.is_instance_of::<PyBytes>() || value.is_instance_of::<PyByteArray>() {
            Ok(Self::Bytes(value.extract()?))
        } else if value.is_instance_of::<PyMemoryView>() {
            Ok(Self::Bytes(value.call_method0("tobytes")?.extract()?))
        } else {
            let found = value.get_type().name()?;
            Err(PyTypeError::new_err(format!(
                "expected str or bytes, not {found}"
            )))
        }
    }
}

pub(crate) struct Key(pub(crate) String);

impl<'py> FromPyObject<'_, 'py> for Key {
    type Error = PyErr;

    fn extract(key: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match String::from_utf8(key.extract::<Value>()?.to_vec()) {
            Ok(text) => Ok(Self(text)),
            Err(_) => Err(invalid(key.py(), "a key must be UTF-8 text")),
        }
    }
}

pub(crate) struct Keys(Vec<Key>);

impl Keys {
    pub(crate) fn borrowed(&self) -> Vec<&str> {
        self.0.iter().map(|key| &*key.0).collect()
    }
}

impl<'py> FromPyObject<'_, 'py> for Keys {
    type Error = PyErr;

    fn extract(keys: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if keys.is_instance_of::<PyString>() || keys.is_instance_of::<PyBytes>() {
            return Err(PyTypeError::new_err(
                "expected a list of keys; write [key] for one",
            ));
        }
        keys.try_iter()?
            .map(|key| key?.extract())
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

/// From a mapping, or from pairs.
pub(crate) struct Pairs(Vec<(Key, Value)>);

impl Pairs {
    pub(crate) fn borrowed(&self) -> Vec<(&str, &[u8])> {
        self.0
            .iter()
            .map(|(key, value)| (&*key.0, &**value))
            .collect()
    }
}

impl<'py> FromPyObject<'_, 'py> for Pairs {
    type Error = PyErr;

    fn extract(pairs: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let pairs = match pairs.hasattr("items")? {
            true => pairs.call_method0("items")?,
            false => pairs.to_owned(),
        };
        pairs
            .try_iter()?
            .map(|pair| pair?.extract())
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

/// From seconds or a `timedelta`.
pub(crate) struct Timeout(pub(crate) Duration);

impl<'py> FromPyObject<'_, 'py> for Timeout {
    type Error = PyErr;

    fn extract(timeout: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        // By a look first, since an exception costs as much as the rest of a call.
        let is_number = timeout.is_instance_of::<PyFloat>() || timeout.is_instance_of::<PyInt>();
        let total_seconds = || timeout.call_method0(intern!(timeout.py(), "total_seconds"));
        let seconds: f64 = match is_number {
            true => timeout.extract(),
            false => {
                total_seconds().map_or_else(|_| timeout.extract(), |seconds| seconds.extract())
            }
        }
        .map_err(|_| PyTypeError::new_err("a timeout must be seconds or a timedelta"))?;
        if seconds.is_nan() || seconds < 0.0 {
            let message = format!("a timeout cannot be {seconds}; for no deadline, give math.inf");
            return Err(invalid(timeout.py(), message));
        }
        Ok(Self(
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        ))
    }
}

pub(crate) type PyValue<'py> = Bound<'py, PyBytes>;

pub(crate) fn all_bytes<'py>(py: Python<'py>, values: &[rankstore::Bytes]) -> Vec<PyValue<'py>> {
    values.iter().map(|value| PyBytes::new(py, value)).collect()
}
