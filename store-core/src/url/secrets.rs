//! Keeps passwords out of what is shown, also when a URL is mistyped.

/// What stands for a secret wherever a URL is shown.
pub(super) const HIDDEN: &str = "***";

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

/// For quoting what should have been an address. Text that is not even shaped like one is hidden,
/// because it may be a URL or a connection string, or a piece of one, with a password in it.
pub fn shown_address(text: &str) -> &str {
    let is_plain = !text.contains(['@', '=', '?', '&', ';', '%', ',']);
    let is_numeric = |c: char| c.is_ascii_hexdigit() || "./] ".contains(c);
    let ends_in_number =
        (text.rsplit_once(':')).is_none_or(|(_, port)| port.chars().all(is_numeric));
    if is_plain && ends_in_number {
        text
    } else {
        HIDDEN
    }
}
