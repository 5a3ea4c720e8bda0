use std::process::{Command, ExitCode};

use store_core::{Store, StoreExt, StoreUrl};
use test_support::{Process, patiently};

use crate::place::registry;

const SWITCH: &str = "--worker";

pub fn arguments(task: &str, url: &str, number: usize) -> [String; 5] {
    let program = std::env::current_exe().unwrap();
    [
        program.to_str().unwrap(),
        SWITCH,
        task,
        url,
        &number.to_string(),
    ]
    .map(str::to_owned)
}

/// Starts a worker, which then waits for a line before it opens the store.
pub fn spawn(task: &str, url: &str, number: usize) -> Process {
    let [program, arguments @ ..] = arguments(task, url, number);
    Process::spawn(Command::new(program).args(arguments))
}

pub fn run_if_asked() -> Option<ExitCode> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, switch, task, url, number] = &arguments[..] else {
        return None;
    };
    if switch != SWITCH {
        return None;
    }
    let number: usize = number.parse().unwrap();
    std::io::stdin().read_line(&mut String::new()).unwrap();
    patiently(async {
        if task == "disks" {
            return crate::disks::fill_and_freeze(url).await;
        }
        let url: StoreUrl = url.parse().unwrap();
        let url = if task == "read" {
            url.into_visitor()
        } else {
            url
        };
        let store = registry().open_url(url).await.unwrap();
        match &**task {
            "add" => add(&*store, number).await,
            "read" => crate::growth::read_repeatedly(&*store, number).await,
            "lease" => crate::containers::contend(&*store).await,
            "count" => count(&*store, number).await,
            _ => write_until_killed(&*store, number).await,
        }
        store.close().await.unwrap();
    });
    Some(ExitCode::SUCCESS)
}

/// Meets the others, then adds 1 to `n` 200 times and prints each sum.
async fn count(store: &dyn Store, world_size: usize) {
    if store.add("arrived", 1).await.unwrap() == world_size as i64 {
        store.set("go", b"").await.unwrap();
    }
    store.wait(&["go"]).await.unwrap();
    add(store, 200).await;
}

async fn add(store: &dyn Store, times: usize) {
    for _ in 0..times {
        println!("{}", store.add("n", 1).await.unwrap());
    }
}

pub fn value_of(serial: usize) -> Vec<u8> {
    vec![serial as u8; serial * 7919 % 50_000]
}

/// Prints a line after each acknowledged pair of writes.
async fn write_until_killed(store: &dyn Store, writer: usize) {
    for serial in 0..5000 {
        store
            .set(&format!("{writer}/{serial}"), &value_of(serial))
            .await
            .unwrap();
        println!("{}", store.add("n", 1).await.unwrap());
    }
}
