//! Reads a worker from outside: from `/proc`, and its stacks from its memory. It is never stopped or signalled.

use std::collections::HashSet;

use procfs::ProcError;
use procfs::process::{FDTarget, Process};
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};
use store_job::{Frame, Place, ProcessState};

/// Memory that changes as it is read may give nonsense.
const TRIES: usize = 4;
const MOST_DESCENDANTS: usize = 256;
/// These children of a worker only clean up after it, and so outlast SIGTERM.
const HELPERS: [&str; 2] = ["multiprocessing.resource_tracker", "torch_shm_manager"];
const LOADER_LOOP: &str = "_worker_loop";

fn state(pid: i32) -> ProcessState {
    match Process::new(pid)
        .and_then(|process| process.stat())
        .map(|stat| stat.state)
    {
        Ok('R') => ProcessState::Running,
        Ok('D') => ProcessState::Blocked,
        Ok('T' | 't') => ProcessState::Stopped,
        Ok('Z' | 'X') | Err(_) => ProcessState::Exited,
        Ok(_) => ProcessState::Sleeping,
    }
}

/// The id of a worker that has been reaped may be a stranger's by now.
pub(crate) fn state_of_worker(pid: i32) -> ProcessState {
    let parent = Process::new(pid)
        .and_then(|process| process.stat())
        .map(|stat| stat.ppid);
    let is_ours = parent.is_ok_and(|parent| {
        parent as u32 == std::process::id() || is_below(parent, std::process::id())
    });
    if is_ours {
        state(pid)
    } else {
        ProcessState::Exited
    }
}

/// A fork server stands between an agent and workers that are functions.
fn is_below(pid: i32, parent: u32) -> bool {
    Process::new(pid)
        .and_then(|process| process.stat())
        .is_ok_and(|stat| stat.ppid as u32 == parent)
}

/// The nearest first.
fn descendants(pid: i32) -> Vec<i32> {
    let all = procfs::process::all_processes().into_iter().flatten();
    let all = Vec::from_iter(all.filter_map(|process| process.ok()?.stat().ok()));
    let (mut found, mut at) = (vec![pid], 0);
    while let Some(parent) = found
        .get(at)
        .copied()
        .filter(|_| found.len() <= MOST_DESCENDANTS)
    {
        found.extend(
            all.iter()
                .filter(|stat| stat.ppid == parent)
                .map(|stat| stat.pid),
        );
        at += 1;
    }
    found.split_off(1)
}

/// The bytes that the worker has written, unless it waits for a disk, or has a child that may be saving for it.
pub(crate) fn written_at_rest(worker: i32) -> Option<u64> {
    let may_save = |pid| {
        let words = Process::new(pid)
            .and_then(|child| child.cmdline())
            .unwrap_or_default();
        let is_helper = words
            .iter()
            .any(|word| HELPERS.iter().any(|helper| word.contains(helper)));
        !is_helper && !matches!(state(pid), ProcessState::Exited | ProcessState::Stopped)
    };
    let process = Process::new(worker).ok()?;
    let mut threads = process.tasks().ok()?.flatten();
    let is_blocked = threads.any(|thread| thread.stat().is_ok_and(|stat| stat.state == 'D'));
    let is_at_rest = !is_blocked && !descendants(worker).into_iter().any(may_save);
    is_at_rest.then(|| process.io().map_or(0, |io| io.wchar))
}

/// The main thread's frames, the innermost first. A failure is in words.
fn frames(pid: i32) -> Result<Vec<py_spy::Frame>, String> {
    let config = Config {
        blocking: LockingStrategy::NonBlocking,
        collect_thread_names: false,
        ..Config::default()
    };
    let read = || PythonSpy::new(pid, &config)?.get_stack_traces();
    let traces = (1..TRIES).fold(read(), |traces, _| traces.or_else(|_| read()));
    // The threads are listed from the youngest.
    let mut traces = traces.map_err(|error| match is_refused(pid) {
        true => "ptrace is refused".to_owned(),
        false => format!("py-spy cannot read it: {error}"),
    })?;
    Ok(traces.pop().map(|trace| trace.frames).unwrap_or_default())
}

/// py-spy's own errors hide a refusal.
fn is_refused(pid: i32) -> bool {
    let memory = Process::new(pid).and_then(|process| process.mem());
    matches!(memory, Err(ProcError::PermissionDenied(_)))
}

fn place_of(pid: i32, frames: Vec<py_spy::Frame>) -> Place {
    let frame = |frame: py_spy::Frame| Frame {
        file: frame.filename,
        line: frame.line.max(0) as u32,
        function: frame.name,
    };
    Place {
        state: state(pid),
        stack: frames.into_iter().map(frame).collect(),
        ..Place::default()
    }
}

/// Where a worker of a `DataLoader` is, unless it only waits for work.
pub(crate) fn busy_loader_worker(pid: i32) -> Option<Place> {
    let mut stack = frames(pid).ok()?;
    let start = stack.iter().position(|frame| frame.name == LOADER_LOOP)?;
    // A forked worker has its parent's frames below its own.
    stack.truncate(start + 1);
    let is_idle = start > 0
        && stack[start - 1]
            .filename
            .ends_with("/multiprocessing/queues.py");
    Some(place_of(pid, stack)).filter(|place| !is_idle || place.state == ProcessState::Stopped)
}

pub(crate) fn place(worker: i32) -> Place {
    let state = state_of_worker(worker);
    if state == ProcessState::Exited {
        return Place {
            state,
            ..Place::default()
        };
    }
    // A worker that is a shell script has its Python below it.
    let read = |pid| frames(pid).map(|frames| (pid, frames));
    let found = read(worker).or_else(|why| {
        let is_python = |pid: &i32| {
            Process::new(*pid)
                .and_then(|process| process.exe())
                .is_ok_and(|exe| exe.to_string_lossy().contains("python"))
        };
        let below = if is_python(&worker) {
            Vec::new()
        } else {
            descendants(worker)
        };
        below.into_iter().find(is_python).map_or(Err(why), read)
    });
    match found {
        Ok((pid, frames)) => place_of(pid, frames),
        Err(why) => Place {
            state,
            missing: Some(why),
            ..Place::default()
        },
    }
}

/// Whether the worker, or a process that it has started, has a TCP connection to this `port`.
pub(crate) fn has_connected(worker: i32, port: u16) -> Option<bool> {
    if state_of_worker(worker) == ProcessState::Exited {
        return None;
    }
    let process = Process::new(worker).ok()?;
    let connections = process
        .tcp()
        .ok()?
        .into_iter()
        .chain(process.tcp6().unwrap_or_default());
    let sockets = HashSet::<u64>::from_iter(
        connections
            .filter(|entry| entry.remote_address.port() == port)
            .map(|entry| entry.inode),
    );
    let has_one =
        |pid| {
            let mut files = Process::new(pid)
                .and_then(|process| process.fd())
                .ok()?
                .flatten();
            Some(files.any(
                |file| matches!(file.target, FDTarget::Socket(inode) if sockets.contains(&inode)),
            ))
        };
    Some(
        has_one(worker)?
            || descendants(worker)
                .into_iter()
                .any(|pid| has_one(pid) == Some(true)),
    )
}
