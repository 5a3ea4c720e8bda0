use pyo3::prelude::*;
use rankstore::{Error, ErrorKind};

/// The exception of the error's kind.
pub(crate) fn raise(py: Python<'_>, error: Error) -> PyErr {
    let exception = py.import("rankstore._errors").and_then(|errors| {
        let kind = format!("{:?}", error.kind());
        let exception = errors.call_method1("of_kind", (kind, error.to_string()))?;
        exception.setattr("missing_keys", error.missing_keys())?;
        exception.setattr("missing_ranks", error.missing_ranks())?;
        exception.setattr("outcome_unknown", error.outcome_unknown())?;
        exception.setattr("unknown_option", error.unknown_option())?;
        exception.setattr("address_in_use", error.address_in_use())?;
        Ok(exception)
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
