//! Showing what users typed or stored, in errors, logs and reports.

use std::fmt::Write;
use std::ops::RangeInclusive;

/// What stands for a secret wherever one would be shown.
pub(crate) const HIDDEN: &str = "***";

/// Whether the character could steer a terminal, or reorder the text around it.
pub(crate) fn is_unsafe_to_show(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text, with Rust's escapes for what could steer a terminal.
pub fn escaped(text: &str) -> String {
    escape_with(text, |escaped, character| {
        escaped.extend(character.escape_debug())
    })
}

/// The text in at most `longest` bytes, with `...` where it was cut.
///
/// ```
/// assert_eq!(store_core::text::shortened("crème brûlée", 6), "cr...");
/// ```
pub fn shortened(text: &str, longest: usize) -> String {
    match text.len() <= longest {
        true => text.to_owned(),
        false => format!(
            "{}...",
            &text[..text.floor_char_boundary(longest.saturating_sub(3))]
        ),
    }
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

/// The runs of consecutive numbers among `numbers`, in order.
pub fn runs(numbers: impl IntoIterator<Item = u64>) -> Vec<RangeInclusive<u64>> {
    let mut numbers = Vec::from_iter(numbers);
    numbers.sort_unstable();
    let runs = numbers.chunk_by(|number, next| next - number <= 1);
    runs.map(|run| run[0]..=run[run.len() - 1]).collect()
}

/// How a list of numbers is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListStyle {
    /// As in `1-2,8-10`.
    Compact,
    /// As in `1, 2, 8-10`, for a sentence.
    Prose,
}

/// Runs of numbers, of which the first `most` are spelled out.
///
/// ```
/// use store_core::text::{ListStyle, format_runs, runs};
///
/// let runs = runs([12, 1, 2, 8, 9, 10, 14, 15]);
/// assert_eq!(format_runs(&runs, ListStyle::Compact, usize::MAX), "1-2,8-10,12,14-15");
/// assert_eq!(format_runs(&runs, ListStyle::Prose, 2), "1, 2, 8-10 and 3 more");
/// ```
pub fn format_runs(runs: &[RangeInclusive<u64>], style: ListStyle, most: usize) -> String {
    let separator = match style {
        ListStyle::Compact => ",",
        ListStyle::Prose => ", ",
    };
    let width = |run: &RangeInclusive<u64>| run.end().saturating_sub(*run.start());
    let (shown, rest) = runs.split_at(most.min(runs.len()));
    let shown = shown.iter().map(|run| match width(run) {
        0 => run.start().to_string(),
        1 if style == ListStyle::Prose => format!("{}, {}", run.start(), run.end()),
        _ => format!("{}-{}", run.start(), run.end()),
    });
    let text = Vec::from_iter(shown).join(separator);
    match rest
        .iter()
        .map(|run| u128::from(width(run)) + 1)
        .sum::<u128>()
    {
        0 => text,
        more => format!("{text} and {more} more"),
    }
}

/// Ranks for people to read, such as "rank 5" or "ranks 1, 2, 8-15".
pub fn format_ranks(runs: &[RangeInclusive<u64>], style: ListStyle) -> String {
    const RUNS_SHOWN: usize = 20;
    let noun = match runs {
        [run] if run.start() == run.end() => "rank",
        _ => "ranks",
    };
    format!("{noun} {}", format_runs(runs, style, RUNS_SHOWN))
}

/// A number with its noun, as in "1 rank" or "2 ranks".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A titled list after a blank line, which says how many of `total` it leaves out. Without entries, it is empty.
pub fn section(title: &str, entries: impl Iterator<Item = String>, total: u64) -> String {
    let mut entries = Vec::from_iter(entries);
    if entries.is_empty() {
        return String::new();
    }
    if let more @ 1.. = total.saturating_sub(entries.len() as u64) {
        entries.push(format!("and {more} more"));
    }
    format!("\n\n{title}\n  {}", entries.join("\n  "))
}
