//! Showing what users typed or stored.

use std::fmt::Write;

/// Whether the character could steer a terminal, or reorder the text around it.
pub(crate) fn is_unsafe_to_show(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// With Rust's escapes for what could steer a terminal.
pub fn escaped(text: &str) -> String {
    escape_with(text, |escaped, character| {
        escaped.extend(character.escape_debug())
    })
}

/// Compact JSON that has the same value, with escapes for what could steer a terminal.
pub fn escaped_json(json: &str) -> String {
    escape_with(json, |escaped, character| {
        let _ = write!(escaped, "\\u{:04x}", u32::from(character));
    })
}

fn escape_with(text: &str, escape: impl Fn(&mut String, char)) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match is_unsafe_to_show(character) {
            true => escape(&mut escaped, character),
            false => escaped.push(character),
        }
    }
    escaped
}
