//! `RANKSTORE_TOKEN` and `serve --tokens`.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use test_support::{Process, Served, Signal, rankstore};

use crate::status::http;

const TOKEN: &str = "hunter2-hunter2-hunter2";

fn with_token(token: &str) -> Command {
    let mut command = rankstore!();
    command
        .env("RANKSTORE_TOKEN", token)
        .env("RANKSTORE_LOG", "debug");
    command
}

/// Gives the exit status and all that it printed, in which no token may be.
fn run(token: &str, line: &str) -> (i32, String) {
    let (status, output, errors) = Process::spawn(with_token(token).args(line.split(' '))).finish();
    let text = [output, errors].concat().join("\n");
    assert!(!text.contains("hunter2"), "{text}");
    (status.code().unwrap(), text)
}

fn admin_of(served: &Served) -> String {
    served.process.next_line().replace("admin on http://", "")
}

fn stop(served: Served) {
    served.process.signal(Signal::TERM);
    let (status, _, log) = served.process.finish();
    assert!(
        status.success() && !log.concat().contains("hunter2"),
        "{log:?}"
    );
}

#[test]
fn the_variable_closes_a_server_and_opens_it_to_commands_and_relays() {
    let root = Served::with(with_token(&format!("{TOKEN}\r\n")), "--admin 127.0.0.1:0");
    let (url, admin) = (&root.url, admin_of(&root));
    assert_eq!(run(TOKEN, &format!("set {url} plans/key v")).0, 0);
    for (token, why) in [
        ("", "set RANKSTORE_TOKEN"),
        ("hunter2", "does not know the token"),
    ] {
        for command in [
            format!("get {url} plans/key"),
            format!("status {url}"),
            format!("serve --listen 127.0.0.1:0 --allow ::1 --upstream {url}"),
        ] {
            let (status, text) = run(token, &format!("--timeout none {command}"));
            assert!(status == 4 && text.contains(why), "{command}: {text}");
        }
    }
    root.process.logged("its token is wrong");
    assert!(run(TOKEN, &format!("status {url}")).1.contains("plans/"));
    let page = http(&admin, "GET /status");
    assert!(
        page.contains(r#""keys":1"#) && !page.contains("plans"),
        "{page}"
    );

    let relay = Served::with(
        with_token(TOKEN),
        &format!("--upstream {url} --allow 127.0.0.1"),
    );
    assert_eq!(run("", &format!("check {} plans/key", relay.url)).0, 0);
    [relay, root].into_iter().for_each(stop);
}

#[test]
fn a_token_that_closes_nothing_is_not_passed_over_in_silence() {
    let (status, text) = run(" ", "serve --listen 127.0.0.1:0");
    assert!(
        status == 2 && text.contains("RANKSTORE_TOKEN is set but blank"),
        "{text}"
    );
    for (name, value, host, complaint) in [
        ("RANKSTORE_TOKENS", "", "127.0.0.1", "is set but blank"),
        ("RANKSTORE_TOKEN_FILE", TOKEN, "127.0.0.1", "is unknown"),
        ("RANKSTORE_ALLOW", " ", "0.0.0.0", "is set but blank"),
        ("RANKSTORE_TLS_CA", "", "0.0.0.0", "is set but blank"),
    ] {
        let (mut command, listen) = (rankstore!(), format!("--listen={host}:0"));
        let (status, _, errors) =
            Process::spawn(command.env(name, value).args(["serve", &listen])).finish();
        assert_eq!(status.code(), Some(2));
        assert!(errors[0].contains(&format!("{name} {complaint}")) && !errors[0].contains(TOKEN));
    }
    let mut on_loopback = rankstore!();
    on_loopback.env("RANKSTORE_ALLOW", "");
    let open = Served::by(on_loopback);
    let (status, text) = run(TOKEN, &format!("add {} n 1", open.url));
    assert!(status == 0 && text.contains("asks for no token"), "{text}");
    for flag in ["--token ", "--token=", "--tokens "] {
        assert_eq!(run("", &format!("serve {flag}{TOKEN}")).0, 2);
    }
    Served::by(with_token("short"))
        .process
        .logged("short enough to be guessed");
}

#[test]
fn sighup_reads_the_tenants_again_unless_the_file_is_bad() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (path, write) = (file.path().display(), |text: &str| {
        std::fs::write(&file, text).unwrap()
    });
    let vision = format!("[vision]\ntoken = '{TOKEN}'\nquota = '1MiB'\n");
    write(&vision);
    let served = Served::with(
        with_token(""),
        &format!("--tokens {path} --admin 127.0.0.1:0"),
    );
    let (url, admin) = (&served.url, admin_of(&served));
    let add = |token| run(token, &format!("add {url} plans/n 1"));
    assert_eq!(add(TOKEN), (0, "1".into()));

    for (speech, complaint) in [
        ("token = hunter2-speech", ", line 5: "),
        (
            "token = 'hunter2-speech'\nquota = '4GiB'",
            "speech needs 4.0 GiB, and --max-memory of 4.0 GiB",
        ),
    ] {
        write(&format!("{vision}[speech]\n{speech}"));
        served.process.signal(Signal::HUP);
        let line = served.process.logged("the tenants stay as they were");
        assert!(
            line.contains(complaint) && !line.contains("hunter2"),
            "{line}"
        );
        assert_eq!(add("hunter2-speech").0, 4);
        let (status, text) = run("", &format!("serve --listen 127.0.0.1:0 --tokens {path}"));
        assert!(status == 2 && text.contains(complaint), "{text}");
    }
    write(&format!("{vision}[speech]\ntoken = 'hunter2-speech'"));
    served.process.signal(Signal::HUP);
    served.process.logged("the tenants are now those of");
    assert_eq!([add(TOKEN).1, add("hunter2-speech").1], ["2", "1"]);

    let own = run(TOKEN, &format!("status {url}")).1;
    assert!(
        own.contains("vision: ") && own.contains("plans/") && !own.contains("speech"),
        "{own}"
    );
    let all = run("", &format!("status {admin}")).1;
    assert!(
        all.contains("speech: ") && all.contains(" of 1.0 MiB") && !all.contains("plans"),
        "{all}"
    );
    let metrics = http(&admin, "GET /metrics");
    assert!(metrics.contains("\nrankstore_tenant_limit_bytes{tenant=\"vision\"} 1048576\n"));
    assert!(metrics.contains("\nrankstore_keys 2\n"), "{metrics}");
    stop(served);
}

#[test]
fn strangers_cannot_use_up_the_descriptors() {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        "ulimit -n 64; exec \"$0\" \"$@\"",
        env!("CARGO_BIN_EXE_rankstore"),
    ]);
    shell.env("RANKSTORE_TOKEN", TOKEN);
    let served = Served::with(shell, "--handshake-timeout 1h");
    let linger = |_| {
        let mut stranger = TcpStream::connect(("127.0.0.1", served.port)).unwrap();
        let _ = stranger.write_all(b"\x00");
        stranger
    };
    let _strangers = Vec::from_iter((0..200).map(linger));
    assert_eq!(
        run(TOKEN, &format!("add {} n 1", served.url)),
        (0, "1".into())
    );
    served.process.logged("the oldest of too many");
}
