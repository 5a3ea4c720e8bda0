//! What Python callers may pass.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyFloat, PyInt, PyMemoryView, PyString};
use rankstore::backend::Deadline;

use crate::errors::invalid;

/// Checks a rank or a size.
pub(crate) fn in_range(py: Python<'_>, what: &str, given: i64) -> PyResult<u32> {
    u32::try_from(given).map_err(|_| invalid(py, format!("{what} {given} is out of range")))
}

/// The error for a value that is not what is `expected`. PyO3 adds the argument's name as a note.
pub(crate) fn wrong_type(expected: &str, found: &Bound<'_, PyAny>) -> PyErr {
    match found.get_type().fully_qualified_name() {
        Ok(found) => PyTypeError::new_err(format!("{expected}, not {found}")),
        Err(error) => error,
    }
}

/// Whether `value` is one key or value, which would also pass for a list of letters or numbers.
pub(crate) fn is_text(value: &Bound<'_, PyAny>) -> bool {
    value.is_instance_of::<PyString>()
        || value.is_instance_of::<PyBytes>()
        || value.is_instance_of::<PyByteArray>()
        || value.is_instance_of::<PyMemoryView>()
}

pub(crate) struct UrlText(pub(crate) String);

impl<'py> FromPyObject<'_, 'py> for UrlText {
    type Error = PyErr;

    fn extract(url: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match url.is_instance_of::<PyString>() {
            true => url.extract().map(Self),
            false => Err(wrong_type(
                "url must be a str, such as \"tcp://HOST:PORT\" or \"file:///PATH\"",
                &url,
            )),
        }
    }
}

/// A copy of a value's bytes, so that a call holds no Python object and can end without the GIL.
#[derive(Default)]
pub(crate) struct Value(pub(crate) Vec<u8>);

impl<'py> FromPyObject<'_, 'py> for Value {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if let Ok(text) = value.cast::<PyString>() {
            Ok(Self(text.to_str()?.into()))
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            Ok(Self(bytes.as_bytes().into()))
        } else if let Ok(bytes) = value.cast::<PyByteArray>() {
            Ok(Self(bytes.to_vec()))
        } else if value.is_instance_of::<PyMemoryView>() {
            value.call_method0("tobytes")?.extract()
        } else {
            Err(wrong_type("a value must be str or bytes", &value))
        }
    }
}

pub(crate) struct Key(pub(crate) String);

impl<'py> FromPyObject<'_, 'py> for Key {
    type Error = PyErr;

    fn extract(key: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if !is_text(&key) {
            return Err(wrong_type("a key or a name must be str or bytes", &key));
        }
        match String::from_utf8(key.extract::<Value>()?.0) {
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
        if is_text(&keys) {
            return Err(PyTypeError::new_err(
                "expected a list of keys; write [key] for one",
            ));
        }
        (keys.try_iter())
            .map_err(|_| wrong_type("expected a list of keys", &keys))?
            .map(|key| key?.extract())
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

/// Keys with their values, from a mapping or from pairs.
pub(crate) struct Pairs(Vec<(Key, Value)>);

impl Pairs {
    pub(crate) fn borrowed(&self) -> Vec<(&str, &[u8])> {
        self.0
            .iter()
            .map(|(key, value)| (&*key.0, &*value.0))
            .collect()
    }
}

impl<'py> FromPyObject<'_, 'py> for Pairs {
    type Error = PyErr;

    fn extract(pairs: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let expected = "expected a mapping, or pairs of a key and a value";
        if is_text(&pairs) {
            return Err(wrong_type(expected, &pairs));
        }
        let pairs = match pairs.hasattr("items")? {
            true => pairs.call_method0("items")?,
            false => pairs.to_owned(),
        };
        pairs
            .try_iter()
            .map_err(|_| wrong_type(expected, &pairs))?
            .map(|pair| pair?.extract())
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

/// A timeout, from seconds or a `timedelta`.
pub(crate) struct Timeout(pub(crate) Duration);

impl Timeout {
    pub(crate) fn or_never(timeout: Option<Self>) -> Deadline {
        Deadline::after(timeout.map_or(Duration::MAX, |timeout| timeout.0))
    }
}

impl<'py> FromPyObject<'_, 'py> for Timeout {
    type Error = PyErr;

    fn extract(timeout: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let mistake = || wrong_type("a timeout must be seconds or a timedelta", &timeout);
        // PyTorch's `queue_pop` takes `block` where ours takes a timeout.
        if timeout.is_instance_of::<PyBool>() {
            return Err(mistake());
        }
        // The type is checked first, since an exception costs as much as the rest of a call.
        let is_number = timeout.is_instance_of::<PyFloat>() || timeout.is_instance_of::<PyInt>();
        let total_seconds = || timeout.call_method0(intern!(timeout.py(), "total_seconds"));
        let seconds: f64 = match is_number {
            true => timeout.extract(),
            false => {
                total_seconds().map_or_else(|_| timeout.extract(), |seconds| seconds.extract())
            }
        }
        .map_err(|_| mistake())?;
        if seconds.is_nan() || seconds < 0.0 {
            let message = format!("a timeout cannot be {seconds}; for no deadline, give math.inf");
            return Err(invalid(timeout.py(), message));
        }
        Ok(Self(
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        ))
    }
}
