//! Keeps passwords out of what is shown, also when a URL is mistyped.

use crate::text::HIDDEN;

#[derive(Clone, Copy)]
pub(super) enum Secrets {
    Hidden,
    Shown,
}

pub(super) fn is_secret(name: &str) -> bool {
    ["pass", "secret", "token", "psk"]
        .iter()
        .any(|word| name.contains(word))
}

pub(super) fn shown_value<'a>(name: &str, value: &'a str) -> &'a str {
    if is_secret(name) { HIDDEN } else { value }
}

/// Whether one of the `separators` in `text` is followed by an option with a secret, which would then
/// be shown as part of something else.
pub(super) fn has_secret_option(text: &str, separators: &[char]) -> bool {
    let options = text.split(separators).skip(1);
    (options.filter_map(|pair| pair.split_once('=')))
        .any(|(name, _)| is_secret(&name.to_ascii_lowercase()))
}
