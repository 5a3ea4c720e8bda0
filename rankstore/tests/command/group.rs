//! The commands that join a group, as real processes.

use std::process::Command;

use test_support::{Process, Served, eventually, rankstore, reserve_port};

fn rank(url: &str, line: &str, rank: u32, size: u32) -> Process {
    let (command, rest) = line.split_once(' ').unwrap();
    let mut process = rankstore!();
    process.args([command, url]).args(rest.split(' '));
    Process::spawn(
        process
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", size.to_string()),
    )
}

#[track_caller]
fn fails(process: Process, status: i32, complaint: &str) {
    let (found, stdout, stderr) = process.finish();
    assert_eq!(
        (found.code(), stdout),
        (Some(status), Vec::new()),
        "{stderr:?}"
    );
    assert!(stderr.concat().contains(complaint), "{stderr:?}");
}

/// Waits until the ranks have slots in some generation.
fn until_in_slots(url: &str, ranks: &[u32]) {
    eventually("the ranks have slots", || {
        // This fails until a rank has made the store's file.
        let (_, keys, _) = Process::spawn(rankstore!().args(["keys", url])).finish();
        let has_slot = |rank| {
            keys.iter()
                .any(|key| key.contains("/g/") && key.ends_with(&format!("/{rank}")))
        };
        ranks.iter().all(has_slot)
    });
}

#[test]
fn a_script_uses_one_name_again_and_again_also_when_rank_0_hosts() {
    let folder = tempfile::tempdir().unwrap();
    let (served, (_reserved, port)) = (Served::by(rankstore!()), reserve_port());
    let script = r#"for step in 1 2 3 4 5; do
        "$0" barrier "$1" g --rank $2 --world-size 3
        "$0" gather "$1" g "$step.$2" --rank $2 --world-size 3
        echo "from $2" | "$0" broadcast "$1" g - --rank $2 --world-size 3
    done"#;
    let expected = (1..=5).flat_map(|step| {
        [0, 1, 2]
            .map(|rank| format!("{step}.{rank}"))
            .into_iter()
            .chain(["from 0".into()])
    });
    let expected = Vec::from_iter(expected);
    let file = format!("file://{}/store?world_size=3", folder.path().display());
    for url in [&served.url, &file, "env://"] {
        let ranks = Vec::from_iter((0..3).map(|rank| {
            let mut shell = Command::new("sh");
            shell.args([
                "-ec",
                script,
                env!("CARGO_BIN_EXE_rankstore"),
                url,
                &rank.to_string(),
            ]);
            Process::spawn(
                shell
                    .env("MASTER_ADDR", "127.0.0.1")
                    .env("MASTER_PORT", port.to_string()),
            )
        }));
        for rank in ranks {
            assert_eq!(rank.succeed(), expected, "{url}");
        }
    }
}

#[test]
fn a_rerun_after_a_kill_gets_no_value_of_the_dead_and_names_them_if_they_stay_away() {
    let folder = tempfile::tempdir().unwrap();
    let served = Served::by(rankstore!());
    let url = |scheme| format!("{scheme}://{}/{scheme}", folder.path().display());
    for url in [served.url.clone(), url("file"), url("sqlite")] {
        let dead = [0, 1].map(|number| rank(&url, "gather g dead", number, 3));
        until_in_slots(&url, &[0, 1]);
        drop(dead);
        fails(
            rank(&url, "gather g alone --timeout 1", 2, 3),
            3,
            "ranks 0, 1 are missing",
        );
        for process in
            [2, 1, 0].map(|number| rank(&url, &format!("gather g {number} --json"), number, 3))
        {
            assert_eq!(process.succeed(), [r#"["0","1","2"]"#]);
        }
    }
}

#[test]
fn a_rank_that_is_killed_while_it_waits_is_named_and_one_that_is_replaced_is_told() {
    let served = Served::by(rankstore!());
    let (killed, displaced) = (
        rank(&served.url, "barrier g", 1, 3),
        rank(&served.url, "barrier g", 2, 3),
    );
    until_in_slots(&served.url, &[1, 2]);
    drop(killed);
    let others = [0, 2].map(|number| rank(&served.url, "barrier g --timeout 8", number, 3));
    fails(displaced, 4, "a newer process has claimed rank 2");
    for other in others {
        fails(other, 3, "rank 1 is missing");
    }
}

#[test]
fn mistakes_are_named() {
    let served = Served::by(rankstore!());
    fails(
        rank(&served.url, "barrier g", 4, 4),
        2,
        "rank 4 is out of range",
    );
    fails(
        rank(&served.url, "broadcast g", 0, 2),
        2,
        "must give a VALUE",
    );
    fails(rank("hash://", "barrier g", 0, 2), 2, "one process");
    let mut nobody = rankstore!();
    fails(
        Process::spawn(nobody.args(["barrier", &served.url, "g"]).env_clear()),
        2,
        "RANK is not set",
    );
    for process in
        [(0, 2), (1, 3)].map(|(number, size)| rank(&served.url, "barrier g", number, size))
    {
        fails(process, 4, "disagree on the world size");
    }
}

#[test]
fn a_terminal_shows_how_many_have_arrived() {
    use std::io::Read;

    use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

    let served = Served::by(rankstore!());
    let screen = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    grantpt(&screen).and_then(|()| unlockpt(&screen)).unwrap();
    let terminal = ptsname(&screen, Vec::new()).unwrap().into_string().unwrap();
    let script = format!(
        r#"exec "$0" barrier {} g --rank 1 --world-size 3 2>{terminal}"#,
        served.url
    );
    // Held open, or reading fails until the command has opened it.
    let _terminal = std::fs::File::open(&terminal).unwrap();
    let watched =
        Process::spawn(Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_rankstore")]));
    let second = rank(&served.url, "barrier g", 2, 3);
    let (mut screen, mut shown) = (std::fs::File::from(screen), String::new());
    while !shown.contains("2 of 3 ranks have arrived") {
        let mut bytes = [0; 256];
        let len = screen.read(&mut bytes).unwrap();
        shown += &String::from_utf8_lossy(&bytes[..len]);
        assert!(!shown.contains("timed out"), "{shown}");
    }
    for process in [rank(&served.url, "barrier g", 0, 3), second, watched] {
        process.succeed();
    }
}

#[test]
fn a_host_that_fails_waits_for_nobody_else_and_one_that_is_absent_is_named() {
    let (_reserved, port) = reserve_port();
    let url = |rank| format!("tcp://127.0.0.1:{port}?rank={rank}&world_size=2&linger=none");
    fails(
        rank(&url(0), "barrier g --timeout 1", 0, 2),
        3,
        "rank 1 is missing",
    );
    fails(
        rank(&url(1), "barrier g --timeout 1", 1, 2),
        3,
        "rank 0, which should host",
    );
}

/// A command whose whole environment is `variables`, written as in a shell.
fn with_only<'a>(command: &'a mut Command, variables: &str) -> &'a mut Command {
    let variables = variables.split(' ').filter_map(|set| set.split_once('='));
    command.env_clear().envs(variables)
}

#[test]
fn the_innermost_launcher_gives_rank_and_size_and_its_rank_0_hosts() {
    let (_reserved, port) = reserve_port();
    let allocation = "SLURM_PROCID=0 SLURM_NTASKS=1";
    for launcher in [
        "RANK=# WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1",
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2",
        "PMI_RANK=# PMI_SIZE=2",
        "MV2_COMM_WORLD_RANK=# MV2_COMM_WORLD_SIZE=2",
        "SLURM_PROCID=# SLURM_NTASKS=2",
        "SLURM_PROCID=# SLURM_NTASKS=2 WORLD_SIZE=2",
        "SLURM_PROCID=# SLURM_NTASKS=2 RANK=#",
    ] {
        for process in ["0", "1"].map(|rank| {
            let own = launcher.replace('#', rank);
            let variables = format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={port} {allocation} {own}");
            let arguments = ["gather", "env://", "g", rank, "--timeout", "20"];
            Process::spawn(with_only(rankstore!().args(arguments), &variables))
        }) {
            assert_eq!(process.succeed(), ["0", "1"], "{launcher}");
        }
    }
}

#[test]
fn launchers_that_contradict_each_other_are_named() {
    for (variables, complaint) in [
        (
            "RANK=0 SLURM_PROCID=1 SLURM_NTASKS=2",
            "RANK is 0, but SLURM_PROCID is 1",
        ),
        (
            "WORLD_SIZE=1 SLURM_PROCID=0 SLURM_NTASKS=2",
            "WORLD_SIZE is 1, but SLURM_NTASKS is 2",
        ),
        ("RANK=0", "WORLD_SIZE is not set"),
        (
            "RANK=0 PMI_RANK=1 SLURM_NTASKS=2",
            "RANK is 0, but PMI_RANK is 1",
        ),
        ("PMI_RANK=0", "PMI_SIZE is not set"),
        ("PMI_RANK=x PMI_SIZE=1", "PMI_RANK is \"x\""),
    ] {
        let mut command = rankstore!();
        command.args(["barrier", "hash://", "g"]);
        fails(
            Process::spawn(with_only(&mut command, variables)),
            2,
            complaint,
        );
    }
}

#[test]
fn variables_that_are_set_alone_serve_if_no_launcher_is_complete() {
    for variables in ["RANK=0 SLURM_NTASKS=1", "WORLD_SIZE=1 SLURM_PROCID=0"] {
        let mut command = rankstore!();
        command.args(["gather", "hash://", "g", "alone"]);
        let process = Process::spawn(with_only(&mut command, variables));
        assert_eq!(process.succeed(), ["alone"], "{variables}");
    }
}

/// The ranks are this same test, run again with a launcher's variables.
#[test]
fn a_blocking_group_under_slurm_hosts_unless_a_server_is_there() {
    const IS_RANK: &str = "RANKSTORE_TEST_IS_RANK";
    if std::env::var_os(IS_RANK).is_some() {
        let mut group = rankstore::blocking::Group::from_env("env://?timeout=20", "g").unwrap();
        let values = group.all_gather(group.rank().to_string().as_bytes());
        return assert_eq!(values.unwrap(), ["0", "1"]);
    }
    let (served, (_reserved, free_port)) = (Served::by(rankstore!()), reserve_port());
    let served_port = served.url.rsplit(':').next().unwrap();
    for port in [served_port, &free_port.to_string()] {
        for process in [0, 1].map(|rank| {
            let mut test = Command::new(std::env::current_exe().unwrap());
            test.args(["--nocapture", "a_blocking_group_under_slurm"]);
            let variables = format!(
                "{IS_RANK}=1 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} SLURM_PROCID={rank} \
                 SLURM_NTASKS=2"
            );
            Process::spawn(with_only(&mut test, &variables))
        }) {
            assert!(process.succeed().concat().contains("1 passed"));
        }
    }
}

#[test]
fn ranks_that_finish_leave_no_key() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/store", folder.path().display());
    for process in [0, 1, 2].map(|number| rank(&url, "gather g value", number, 3)) {
        assert_eq!(process.succeed(), ["value"; 3]);
    }
    assert_eq!(
        Process::spawn(rankstore!().args(["keys", &url])).succeed(),
        [""; 0]
    );
}
