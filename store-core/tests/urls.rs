//! URLs as people type them.

use std::path::Path;
use std::time::Duration;

use store_core::{ErrorKind, Result, StoreUrl};

fn url(text: &str) -> StoreUrl {
    text.parse().unwrap()
}

fn complaint<T: std::fmt::Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadUrl);
    error.to_string()
}

fn endpoints(text: &str) -> Result<Vec<String>> {
    let endpoints = text.parse::<StoreUrl>()?.endpoints(None)?;
    Ok(endpoints.iter().map(ToString::to_string).collect())
}

#[test]
fn case_space_and_trailing_slashes_do_not_matter() {
    for text in ["tcp://h:1", " TCP://h:1/\r\n", "Tcp://h:1/?", "tcp://h:1//"] {
        assert_eq!(url(text).to_string(), "tcp://h:1", "{text:?}");
    }
}

#[test]
fn hosts_come_in_lists_and_brackets() {
    let hosts = endpoints("etcd://a:1, [::1]:2,[fe80::1%25eth0]:3").unwrap();
    assert_eq!(hosts, ["a:1", "[::1]:2", "[fe80::1%eth0]:3"]);
    assert_eq!(url("x://[::1]").endpoints(Some(7)).unwrap()[0].port(), 7);
}

#[test]
fn mistakes_in_addresses_show_the_fix() {
    for (text, fix) in [
        ("host:29500", "write tcp://host:29500"),
        ("10.0.0.1:29500", "write tcp://10.0.0.1:29500"),
        ("[::1]:29500", "write tcp://[::1]:29500"),
        ("tcp:host:1", "write tcp://host:1"),
        ("/tmp/store", "write file:///tmp/store"),
        ("tcp://::1:29500", "write tcp://[::1]:29500"),
        ("tcp://fe80::1", "write tcp://[fe80::1]:PORT"),
        ("tcp://[::1", "[::1]:PORT"),
        ("tcp://host", "write tcp://host:PORT"),
        ("tcp://:1", "write tcp://HOST:PORT"),
        ("tcp://host:65536", "0 to 65535"),
        ("tcp://my host:1", "not a host name"),
        ("", "empty"),
    ] {
        let complaint = complaint(endpoints(text));
        assert!(complaint.contains(fix), "{text:?}: {complaint}");
    }
}

#[test]
fn file_paths_are_taken_as_typed() {
    for (text, path) in [
        ("file:///tmp/a", "/tmp/a"),
        ("file:/tmp/a", "/tmp/a"),
        ("file://localhost/tmp/a/", "/tmp/a"),
        ("file:///tmp/my jobs/été #1@x", "/tmp/my jobs/été #1@x"),
        ("file:///tmp/a,token=1/b", "/tmp/a,token=1/b"),
        ("file://localhost/tmp/a,passes=3", "/tmp/a,passes=3"),
        ("file:///tmp/a%20b%3F+100%?timeout=1", "/tmp/a b?+100%"),
    ] {
        assert_eq!(url(text).file_path().unwrap(), Path::new(path));
        let shown = url(text).to_string();
        assert_eq!(url(&shown).file_path().unwrap(), Path::new(path));
    }
    let relative = complaint(url("file://relative/path").file_path());
    assert!(relative.contains("file:///relative/path"), "{relative}");
    assert!(complaint(url("file://").file_path()).contains("names no file"));
}

#[test]
fn timeouts_take_units_seconds_and_none() {
    for (text, timeout) in [
        ("", Duration::from_secs(300)),
        ("timeout=30s", Duration::from_secs(30)),
        ("timeout=500ms", Duration::from_millis(500)),
        ("timeout=5M", Duration::from_secs(300)),
        ("timeout=1.5s", Duration::from_millis(1500)),
        ("TIMEOUT=0.25", Duration::from_millis(250)),
        ("timeout=0", Duration::ZERO),
        ("timeout=None", Duration::MAX),
    ] {
        let info = url(&format!("x://?{text}")).finish().unwrap();
        assert_eq!(info.timeout(), timeout, "{text}");
    }
}

#[test]
fn bad_options_are_named() {
    for (query, expected) in [
        ("timeout=-1", "timeout=-1"),
        ("timeout=nan", "30s, 500ms"),
        ("timeout=1e400", "30s, 500ms"),
        ("timeout=", "30s, 500ms"),
        ("timeout", "write timeout=VALUE"),
        ("timeout=1&timeout=2", "timeout is given twice"),
        (
            "timout=1",
            r#""timout"; x:// takes rank, timeout, world_size"#,
        ),
        ("rank=-1", "rank=-1"),
        ("rank=2&world_size=2", "ranks run from 0 to 1"),
        ("world_size=0", "at least 1"),
        ("a=%ff", "not UTF-8"),
    ] {
        let parsed = format!("x://?{query}").parse::<StoreUrl>();
        let complaint = complaint(parsed.and_then(|url| url.finish()));
        assert!(complaint.contains(expected), "{query}: {complaint}");
    }
}

#[test]
fn credentials_are_decoded() {
    let url = url("redis://us%3Aer:p@ss:%2F+@host:1/0?prefix=a@b");
    assert_eq!(url.username(), Some("us:er"));
    assert_eq!(url.password(), Some("p@ss:/+"));
    assert_eq!(url.authority(), "host:1");
    assert_eq!(url.option("prefix"), Some("a@b"));
    let names = self::url("redis://host?namespace=a,token=1&prefix=b,token=2");
    assert_eq!(names.option("namespace"), Some("a,token=1"));
}

#[test]
fn a_token_that_an_unset_variable_has_left_blank_is_an_error() {
    for text in [
        "tcp://:@host:1",
        "TCP://@host:1",
        "rankstore+tcp://:@host:1",
    ] {
        assert!(complaint(text.parse::<StoreUrl>()).contains("token is blank"));
    }
    assert_eq!(url("redis://:@host:1").password(), None);
}

#[test]
fn a_password_is_never_shown() {
    for text in [
        "redis://user:hunter2@host:1",
        "redis://:hunter2@host:bad",
        "redis://hunter2@host:1",
        "redis://user:hunter2",
        "redis://user:hunter2/x@host:1",
        "redis://user:12/hunter2@host:1",
        "redis://user:12?hunter2@host:1",
        "redis://user:hunter2?a=b@host:1",
        "redis://:a@hunter2/b@host:1",
        "redis:user:hunter2@host:1",
        "user:hunter2@host:1",
        "host:1?password=hunter2",
        "host:1?password=a@hunter2",
        "redis:/user:hunter2@host:1",
        "redis:///user:hunter2/x@host:1",
        "redis://host:1?password=hunter2",
        "redis://host:1?password=a&hunter2",
        "redis://host:1?password=a&hunter2=b&hunter2=c",
        "redis://host:6380,password=hunter2,ssl=True",
        "redis://host:6380, Password = hunter2",
        "redis://host:6380,pwd=hunter2",
        "redis://host:6380,auth=hunter2",
        "redis://host:6380/0,password=hunter2",
        "redis://host:1/0%3Fpassword%3Dhunter2",
        "redis://host:1?timeout=1,password=hunter2",
        "redis://host:1?timeout=1 password=hunter2",
        "unix:///redis.sock,password=hunter2",
        "redis://host:1?sentinel_password%3Dhunter2",
        "redis://host:1?sentinel_password%3Dhunter2==",
        "redis://host:1?sentinel_password:hunter2",
        "redis://host:1?sentinel_passwordhunter2",
        "redis://user%3Ahunter2%40host:1",
        "redis://[::1]:1 auth=hunter2,[",
        "host:6380,password=hunter2,ssl=True",
        "host,password=hunter2",
        "user:hunter2",
        "tcp://a/hunter2@host",
    ] {
        let shown = match text.parse::<StoreUrl>() {
            Ok(url) if url.authority().is_empty() => url.to_string(),
            Ok(url) => match url.endpoints(None) {
                Ok(_) => format!("{url} {url:?} {:?} {:?}", url.finish(), url.file_path()),
                Err(error) => format!("{error} {error:?}"),
            },
            Err(error) => format!("{error} {error:?}"),
        };
        assert!(!shown.contains("hunter2"), "{text}: {shown}");
    }
    let split_at_ampersand = url("redis://host:1?password=a&hunter2=b");
    assert_eq!(split_at_ampersand.option("password"), Some("a"));
    let shown = complaint(split_at_ampersand.finish());
    assert!(
        shown.contains("%26") && !shown.contains("hunter2"),
        "{shown}"
    );
}

#[test]
fn nothing_that_is_shown_can_steer_a_terminal() {
    let odd = "a%1B%0A%C2%9B%E2%80%AE%E2%80%8Fb";
    let with_host = url(&format!("x://{odd}/{odd}?timeout={odd}&{odd}=1"));
    let shown = [
        with_host.to_string(),
        complaint(with_host.file_path()),
        complaint(with_host.reject_path()),
        complaint(with_host.finish()),
        complaint("\u{1b}[2J\u{202e}:1".parse::<StoreUrl>()),
        complaint(format!("x://?{odd}=1&{odd}=2").parse::<StoreUrl>()),
    ];
    for text in shown {
        assert!(text.chars().all(|c| matches!(c, ' '..='~')), "{text:?}");
    }
    assert_eq!(url(&with_host.to_string()).path(), with_host.path());
}

#[test]
fn a_visitor_has_no_place_in_the_job() {
    let rank = url("x://?rank=0&world_size=2");
    assert_eq!(rank.world_size().unwrap(), Some(2));
    let visitor = rank.into_visitor();
    assert_eq!(visitor.rank().unwrap(), None);
    assert_eq!(visitor.world_size().unwrap(), None);
}

#[test]
fn any_timeout_that_is_set_reads_back() {
    let read_back = |timeout| {
        let url: StoreUrl = "demo://?timeout=1s".parse().unwrap();
        url.with_timeout(timeout).finish().unwrap().timeout()
    };
    for timeout in [Duration::ZERO, Duration::from_millis(1500), Duration::MAX] {
        assert_eq!(read_back(timeout), timeout);
    }
    assert_eq!(
        read_back(Duration::MAX - Duration::from_secs(1)),
        Duration::MAX
    );
}
