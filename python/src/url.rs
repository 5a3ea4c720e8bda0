//! The kit's URL, for `rankstore.torch`, which adapts a URL before it opens it.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rankstore::StoreUrl;

use crate::errors::OrRaise;

#[pyclass(frozen, module = "rankstore._native")]
pub(crate) struct Url(pub(crate) StoreUrl);

#[pymethods]
impl Url {
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        text.parse().map(Self).or_raise(py)
    }

    #[getter]
    fn scheme(&self) -> &str {
        self.0.scheme()
    }

    #[getter]
    fn has_credentials(&self) -> bool {
        self.0.username().or(self.0.password()).is_some()
    }

    #[getter]
    fn has_user(&self) -> bool {
        self.0.username().is_some()
    }

    #[getter]
    fn password(&self) -> Option<&str> {
        self.0.password()
    }

    #[getter]
    fn authority(&self) -> &str {
        self.0.authority()
    }

    #[getter]
    fn path(&self) -> &str {
        self.0.path()
    }

    #[getter]
    fn options(&self) -> BTreeMap<&str, &str> {
        self.0.options().collect()
    }

    fn endpoint(&self, py: Python<'_>) -> PyResult<(String, u16)> {
        let first = &self.0.endpoints(None).or_raise(py)?[0];
        Ok((first.host().to_owned(), first.port()))
    }

    fn bool_option(&self, py: Python<'_>, name: &str) -> PyResult<Option<bool>> {
        self.0.bool_option(name).or_raise(py)
    }

    #[pyo3(signature = (**options))]
    fn with_options(&self, options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let mut url = self.0.clone();
        for (name, value) in options.into_iter().flatten() {
            url = match value.extract::<Option<&str>>()? {
                Some(value) => url.with_option(name.extract()?, value),
                None => url.without_option(name.extract()?),
            };
        }
        Ok(Self(url))
    }

    fn with_authority(&self, authority: &str) -> Self {
        Self(self.0.clone().with_authority(authority))
    }

    fn with_password(&self, password: &str) -> Self {
        Self(self.0.clone().with_password(password))
    }

    fn without_credentials(&self) -> Self {
        Self(self.0.clone().without_credentials())
    }

    fn without_path(&self) -> Self {
        Self(self.0.clone().without_path())
    }

    /// Workers find this text in `RANKSTORE_URL`, so it is one word, and its prefix is readable.
    fn __str__(&self) -> String {
        let text = self.0.with_secrets().replace(' ', "%20");
        let (location, query) = text.split_at(text.find('?').unwrap_or(text.len()));
        let plain = [("%2F", "/"), ("%2D", "-"), ("%2E", "."), ("%5F", "_")];
        let unescape = |query: String, (escape, character)| query.replace(escape, character);
        location.to_owned() + &plain.into_iter().fold(query.to_owned(), unescape)
    }
}
