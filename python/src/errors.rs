use pyo3::prelude::*;
use rankstore::{Error, ErrorKind};

/// The exception of the error's kind.
pub(crate) fn raise(py: Python<'_>, error: Error) -> PyErr {
    let exception = py.import("rankstore._errors").and_then(|errors| {
        let details = (
            format!("{:?}", error.kind()),
            error.to_string(),
            error.missing_keys(),
            error.missing_ranks(),
            error.outcome_unknown(),
        );
        errors.call_method1("from_details", details)
    });
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn invalid(py: Python<'_>, message: impl Into<String>) -> PyErr {
    raise(py, Error::new(ErrorKind::InvalidArgument, message))
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for rankstore::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| raise(py, error))
    }
}
