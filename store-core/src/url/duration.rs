use std::time::Duration;

use crate::Result;
use crate::error::bad_url;

/// Reads a duration as URLs and the command line write it: `30s`, `500ms`, `5m`, `1h 30m`, plain
/// seconds, or `none`, which gives [`Duration::MAX`].
///
/// ```
/// # use std::time::Duration;
/// # use store_core::parse_duration;
/// assert_eq!(parse_duration("1.5")?, parse_duration("1500ms")?);
/// assert_eq!(parse_duration("none")?, Duration::MAX);
/// # Ok::<(), store_core::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration> {
    // Lower case also keeps `5M` from meaning five months.
    let text = text.trim().to_ascii_lowercase();
    let duration = match text.parse::<f64>() {
        _ if text == "none" => Some(Duration::MAX),
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    duration.ok_or_else(|| bad_url("write a duration as 30s, 500ms, 5m, plain seconds or none"))
}
