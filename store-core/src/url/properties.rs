//! What must hold of the URL parser for any text. Property tests and the fuzzer share it.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::StoreUrl;

/// Any use of a URL, and all that it shows.
fn exercise(text: &str) -> (Option<StoreUrl>, String) {
    let url: StoreUrl = match text.parse() {
        Ok(url) => url,
        Err(error) => return (None, error.to_string()),
    };
    let errors = [
        url.endpoints(Some(1)).err(),
        url.file_path().err(),
        url.reject_path().err(),
        url.finish().err(),
    ];
    let shown = format!("{url:?} {errors:?}");
    (Some(url), shown)
}

/// Nothing panics, what is shown means the same when it is parsed again, and no password is shown.
pub fn check(text: &str) {
    if let (Some(url), _) = exercise(text) {
        let shown = url.to_string();
        let again = exercise(&shown)
            .0
            .unwrap_or_else(|| panic!("{shown:?} does not parse"));
        assert_eq!(
            (again.scheme(), again.authority(), again.path()),
            (url.scheme(), url.authority(), url.path()),
            "{shown:?}"
        );
        assert_eq!(again.to_string(), shown);
        let whole: StoreUrl = url.with_secrets().parse().unwrap();
        assert_eq!(
            (whole.username(), whole.password(), whole.option("pass")),
            (url.username(), url.password(), url.option("pass"))
        );
        assert_eq!(whole.to_string(), shown);
    }
    let password = format!("hunter2{text}hunter2");
    let escaped = utf8_percent_encode(&password, NON_ALPHANUMERIC);
    let (url, shown) = exercise(&format!("x://me:{escaped}@host:1?secret={escaped}"));
    assert_eq!(url.as_ref().and_then(StoreUrl::password), Some(&*password));
    assert!(!shown.contains("hunter2"), "{shown}");
    // Users often leave a password unescaped.
    let (_, shown) = exercise(&format!("x://me:{password}@host:1"));
    assert!(!shown.contains("hunter2"), "{shown}");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_url_is_shown_faithfully_and_without_its_password(
            text in r"(x:/{0,3})?([ab1:/?@&=,%#\[\] \u{e9}\u{a0}]|%2F|%3F|%40|%20|%26|::1|timeout=|pass=){0,10}"
        ) {
            check(&text);
        }
    }
}
