//! Percent escapes.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::Result;
use crate::error::bad_url;
use crate::text::is_unsafe_to_show;

/// Escapes the characters in `set`, and leaves accents readable.
pub(super) fn escape(text: &str, set: &'static AsciiSet) -> String {
    let mut escaped = String::with_capacity(text.len());
    let trimmed_len = text.trim_end().len();
    for (index, character) in text.char_indices() {
        // White space at the end of a URL would be trimmed.
        let set = if index < trimmed_len {
            set
        } else {
            NON_ALPHANUMERIC
        };
        if character.is_ascii() || is_unsafe_to_show(character) || index >= trimmed_len {
            escaped.extend(utf8_percent_encode(character.encode_utf8(&mut [0; 4]), set));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

pub(super) fn decode(text: &str) -> Result<String> {
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) => Ok(decoded.into_owned()),
        Err(_) => Err(bad_url(
            "a percent escape in the URL is not UTF-8; write a percent sign as %25",
        )),
    }
}
