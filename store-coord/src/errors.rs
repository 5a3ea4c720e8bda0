//! The errors that all recipes share.

use store_core::{Error, ErrorKind};

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

pub(crate) fn corrupt() -> Error {
    Error::new(
        ErrorKind::CorruptData,
        "the store holds a record that rankstore did not write",
    )
}
