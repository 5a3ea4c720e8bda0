//! The commands that talk to a store.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use test_support::{ALL_CAPABILITIES, Process, Served, hold, patiently, rankstore, reserve_port};

/// The exit status, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|s| String::from_utf8(s).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

/// `line` is split at spaces, with `URL` standing for the store and `''` for an empty argument.
fn run(url: &str, line: &str) -> (i32, String, String) {
    let arguments = line
        .split(' ')
        .map(|word| word.replace("URL", url).replace("''", ""));
    outcome(rankstore!().args(arguments))
}

#[test]
fn each_command_prints_its_result_and_exits_as_documented() {
    let served = Served::by(rankstore!());
    for (line, status, printed) in [
        ("set URL k value", 0, ""),
        ("get URL k", 0, "value"),
        ("add URL n -5", 0, "-5\n"),
        ("set URL n -7", 0, ""),
        ("cas URL n -7 8", 0, "8"),
        ("cas URL n -7 9", 1, "8"),
        ("cas URL absent old new", 1, ""),
        ("cas URL lock '' mine", 0, "mine"),
        ("wait URL k n", 0, ""),
        ("check URL k n", 0, ""),
        ("check URL k absent", 1, ""),
        ("delete URL lock", 0, ""),
        ("delete URL lock", 1, ""),
        ("set URL -- -a\nb --x", 0, ""),
        ("count URL", 0, "3\n"),
        ("keys URL", 0, "-a\\nb\nk\nn\n"),
        ("keys URL k", 0, "k\n"),
        ("keys URL --json", 0, "[\"-a\\nb\",\"k\",\"n\"]\n"),
        ("count URL?prefix=other", 0, "0\n"),
        ("capabilities URL", 0, &(ALL_CAPABILITIES.join("\n") + "\n")),
    ] {
        let expected = (status, printed.to_owned(), String::new());
        assert_eq!(run(&served.url, line), expected, "{line}");
    }
}

#[test]
fn leases_lists_the_names_that_are_held() {
    let served = Served::by(rankstore!());
    patiently(async {
        let store = rankstore::open(&served.url).await.unwrap();
        store.set("job/key", b"").await.unwrap();
        let mut held = Vec::new();
        for name in ["job/b", "job/a\n", "other", "job/released"] {
            held.push(hold(&*store, name, test_support::PATIENCE).await);
        }
        held[3].release().await.unwrap();
        for (line, printed) in [
            ("leases URL", "job/a\\n\njob/b\nother\n"),
            ("leases URL job/ --json", "[\"job/a\\n\",\"job/b\"]\n"),
            ("leases URL?prefix=job b", "b\n"),
            ("leases URL none", ""),
        ] {
            let expected = (0, printed.to_owned(), String::new());
            assert_eq!(run(&served.url, line), expected, "{line}");
        }
    });
    let (status, _, stderr) = run(&served.url, "leases URL?protocol=c10d");
    assert!(status == 4 && stderr.contains("Leasing"), "{stderr}");
}

#[test]
fn clear_deletes_a_prefix_and_everything_only_when_told_to() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("file://{}/store", folder.path().display());
    for key in ["a/1", "a/2", "ab", "job/k", "jobs"] {
        run(&url, &format!("set URL {key} v"));
    }
    for (line, status, printed, complaint) in [
        ("clear URL", 2, "", "add --all"),
        ("clear URL ''", 2, "", "add --all"),
        ("clear URL?prefix= ''", 2, "", "prefix is empty"),
        ("clear URL a --all", 2, "", "either"),
        ("clear URL *", 0, "0\n", ""),
        ("clear URL a/", 0, "2\n", ""),
        ("clear URL?prefix=job ''", 0, "1\n", ""),
        ("clear URL?prefix=job", 0, "0\n", ""),
        ("keys URL", 0, "ab\njobs\n", ""),
        ("clear URL --all", 0, "2\n", ""),
        ("clear URL '' --all", 0, "0\n", ""),
    ] {
        let (actual, stdout, stderr) = run(&url, line);
        assert_eq!((actual, &*stdout), (status, printed), "{line}: {stderr}");
        assert!(stderr.contains(complaint), "{line}: {stderr}");
    }
}

#[test]
fn failures_name_their_cause_on_standard_error() {
    let served = Served::by(rankstore!());
    let (_reserved, closed_port) = reserve_port();
    let unreachable = format!("count tcp://127.0.0.1:{closed_port} --timeout 0");
    run(&served.url, "set URL text abc");
    for (line, status, complaint) in [
        ("get URL absent --timeout 50ms", 3, "waiting for \"absent\""),
        (
            "--timeout 0 wait URL?timeout=none text x",
            3,
            "waiting for \"x\"",
        ),
        ("add URL text 1", 4, "not a 64-bit decimal integer"),
        (&unreachable, 4, "refused"),
        ("add URL n one", 2, "invalid value 'one'"),
        ("get URL k --timeout soon", 2, "30s, 500ms"),
        ("get localhost:1 k", 2, "write tcp://localhost:1"),
        ("get ftp://h k", 2, "the schemes are env, "),
        ("serve --listen tcp://u:hunter2@127.0.0.1:0", 2, "no user"),
        ("serve --max-value-size 1", 2, "from 64 bytes"),
        ("serve --listen 29500", 2, "write HOST:PORT"),
        ("serve --max-value-size 8XB", 2, "such as 8MiB"),
        ("serve --max-memory 1,5GiB", 2, "'1,5GiB'"),
        ("serve --max-memory 50%", 2, "'50%'"),
        ("serve --max-memory 1.5.0GiB", 2, "such as 512MiB"),
        ("serve --max-memory 99999999999GiB", 2, "such as 512MiB"),
        ("serve --max-value-size 100.5", 2, "such as 8MiB"),
        ("get URL k --timeout 1,5s", 2, "'1,5s'"),
        ("serve --max-memory 1,password=hunter2", 2, "invalid value"),
        ("tcp://me:hunter2@h:1 get", 2, "tcp://me:***@h:1"),
        ("h:1,password=hunter2 get", 2, "unrecognized subcommand"),
        ("redis://h:1,pwd=hunter2 get", 2, "unrecognized subcommand"),
        ("serve --allow redis://:hunter2@h", 2, "no network"),
        ("serve --allow redis://:hunter2,x@h", 2, "no network"),
        ("serve --listen h:x?password=hunter2", 2, "write HOST:PORT"),
        ("add URL n \u{9b}2J\u{202e}", 2, r"\u{9b}2J\u{202e}"),
        ("get URL/%1B%0A k", 2, r"?prefix=\u{1b}\n"),
    ] {
        let (actual, stdout, stderr) = run(&served.url, line);
        assert_eq!((actual, &*stdout), (status, ""), "{line}: {stderr}");
        assert!(
            stderr.contains(complaint) && !stderr.contains("hunter2"),
            "{line}: {stderr}"
        );
    }
}

#[test]
fn a_value_from_standard_input_comes_back_exactly() {
    let served = Served::by(rankstore!());
    let value: Vec<u8> = (0..=255).chain(*b"\r\n").collect();
    let mut set = rankstore!();
    set.args(["set", &served.url, "k", "-"])
        .stdin(Stdio::piped());
    let mut set = set.spawn().unwrap();
    set.stdin.take().unwrap().write_all(&value).unwrap();
    assert!(set.wait().unwrap().success());
    let got = rankstore!()
        .args(["get", &served.url, "k"])
        .output()
        .unwrap();
    assert_eq!(got.stdout, value);
}

#[test]
fn standard_input_is_read_no_further_than_the_limit() {
    let served = Served::with(rankstore!(), "--max-value-size 2MiB");
    let set_from_pipe = |mebibytes: usize| {
        let mut set = rankstore!();
        set.args(["set", &served.url, "k", "-"]);
        let mut set = set
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut pipe = set.stdin.take().unwrap();
        let piece = vec![7; 1 << 20];
        let taken = (0..mebibytes)
            .take_while(|_| pipe.write_all(&piece).is_ok())
            .count();
        drop(pipe);
        (taken, set.wait_with_output().unwrap())
    };
    assert!(set_from_pipe(2).1.status.success());
    let (taken, refused) = set_from_pipe(64);
    let complaint = String::from_utf8_lossy(&refused.stderr);
    assert!(complaint.contains("limit of 2097152 bytes"), "{complaint}");
    assert_eq!((taken, refused.status.code()), (2, Some(4)));
    assert_eq!(run(&served.url, "get URL k").1.len(), 2 << 20);
}

#[test]
fn json_keeps_keys_exact_and_cannot_steer_a_terminal() {
    let served = Served::by(rankstore!());
    let key = "é\u{7f}\u{9b}\u{202e}\u{200f}\u{2066}";
    run(&served.url, &format!("set URL {key} v"));
    let printed = run(&served.url, "keys URL --json").1;
    assert_eq!(printed.trim(), r#"["é\u007f\u009b\u202e\u200f\u2066"]"#);
    assert_eq!(
        serde_json::from_str::<Value>(&printed).unwrap(),
        json!([key])
    );
}

#[test]
fn get_waits_for_another_process() {
    let served = Served::by(rankstore!());
    let getting = Process::spawn(rankstore!().args(["get", &served.url, "k"]));
    assert_eq!(run(&served.url, "get URL k --timeout 200ms").0, 3);
    run(&served.url, "set URL k v");
    assert_eq!(getting.succeed(), ["v"]);
}

#[test]
fn data_commands_neither_host_nor_join() {
    let served = Served::by(rankstore!());
    let mut as_rank_0 = rankstore!();
    as_rank_0
        .args(["set", "env://", "k", "v"])
        .env_remove("RANKSTORE_URL");
    as_rank_0.envs([
        ("RANK", "0"),
        ("WORLD_SIZE", "2"),
        ("MASTER_ADDR", "127.0.0.1"),
    ]);
    assert_eq!(
        outcome(as_rank_0.env("MASTER_PORT", served.port.to_string())).0,
        0
    );
    assert_eq!(
        run(&served.url, "get URL?serve=true&rank=0&world_size=2 k").1,
        "v"
    );

    let first_rank = format!(
        "{}?world_size=2&wait_for_workers=true&timeout=0",
        served.url
    );
    let error = test_support::patiently(rankstore::open(&first_rank)).unwrap_err();
    assert!(error.to_string().contains("1 of 2 ranks"), "{error}");
}

#[test]
fn data_commands_reach_files_and_never_remove_them() {
    let folder = tempfile::tempdir().unwrap();
    for scheme in ["file", "sqlite"] {
        let url = format!(
            "{scheme}://{}/{scheme}?world_size=1",
            folder.path().display()
        );
        let getting = Process::spawn(rankstore!().args(["get", &url, "n"]));
        assert_eq!(run(&url, "add URL n 2").1, "2\n");
        assert_eq!(getting.succeed(), ["2"]);
        assert_eq!(run(&url, "keys URL").1, "n\n");
        let has_queues = run(&url, "capabilities URL").1.contains("Queues");
        assert_eq!(has_queues, scheme == "sqlite");
    }
}

#[test]
fn a_command_that_stores_nothing_names_a_missing_file_and_creates_none() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/mistyped", folder.path().display());
    for scheme in ["file", "sqlite"] {
        let url = format!("{scheme}://{path}");
        for (line, status) in [
            ("keys URL", 4),
            ("jobs URL", 4),
            ("jobs URL --remove job", 4),
            ("check URL k", 4),
            ("status URL", 4),
            ("count URL", 4),
            ("leases URL", 4),
            ("capabilities URL", 4),
            ("delete URL k", 4),
            ("clear URL job/", 4),
            ("get URL k --timeout 50ms", 3),
            ("wait URL?timeout=0 k", 3),
        ] {
            let through_env = line.replace("URL", "env://");
            let mut command = rankstore!();
            command.args(through_env.split(' '));
            for (actual, stdout, stderr) in
                [run(&url, line), outcome(command.env("RANKSTORE_URL", &url))]
            {
                assert_eq!((actual, &*stdout), (status, ""), "{line}: {stderr}");
                let complaint = format!("{path:?} does not exist");
                assert!(stderr.contains(&complaint), "{line}: {stderr}");
                assert_eq!(folder.path().read_dir().unwrap().count(), 0, "{line}");
            }
        }
    }
}

#[test]
fn env_follows_rankstore_url_to_any_scheme() {
    let mut command = rankstore!();
    command.args(["get", "env://?prefix=b&timeout=0", "k"]);
    let (_, _, stderr) = outcome(command.env("RANKSTORE_URL", "hash://?prefix=a"));
    assert!(stderr.contains("hash://?timeout=0&prefix=a/b"), "{stderr}");
}

#[test]
fn conform_passes_a_live_store_and_leaves_it_as_it_was() {
    let served = Served::by(rankstore!());
    run(&served.url, "set URL mine kept");
    let (status, report, _) = run(&served.url, "conform URL --json");
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!((status, &report["failed"]), (0, &json!(0)), "{report}");
    assert!(report["passed"].as_u64().unwrap() > 100);
    let skip = json!({
        "name": "faults::reads_and_waits_outlast_a_cut",
        "outcome": "skipped",
        "detail": "the fixture has no fault hooks",
    });
    assert!(report["cases"].as_array().unwrap().contains(&skip));
    assert_eq!(run(&served.url, "keys URL").1, "mine\n");
}

#[test]
fn conform_fails_a_store_that_breaks_the_contract() {
    let builder = rankstore::Server::builder().max_value_len(500_000);
    let server = builder.bind("127.0.0.1:0").unwrap();
    let (status, report, _) = run(&server.url(), "conform URL");
    assert_eq!(status, 1);
    assert!(report.contains("failed  limits::a_key_of_4_kib_and_a_value_of_1_mib_fit: "));
}
