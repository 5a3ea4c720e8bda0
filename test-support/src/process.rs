use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

pub use rustix::process::Signal;
use rustix::process::{Pid, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use crate::PATIENCE;

/// A child process whose output is read by the line. Dropping it kills it and its children.
#[derive(Debug)]
pub struct Process {
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
    has_exited: bool,
}

impl Process {
    /// Starts `command` with all three streams piped.
    pub fn spawn(command: &mut Command) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let spawned = piped.stderr(Stdio::piped()).process_group(0).spawn();
        let mut child = spawned.unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
        Self {
            stdout: lines_of(child.stdout.take().unwrap()),
            stderr: lines_of(child.stderr.take().unwrap()),
            child,
            has_exited: false,
        }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal to it alone. After `STOP`, it has stopped when this returns.
    pub fn signal(&self, signal: Signal) {
        self.send(kill_process, signal);
    }

    /// As [`signal`](Self::signal), but its children get the signal too.
    pub(crate) fn signal_all(&self, signal: Signal) {
        self.send(kill_process_group, signal);
    }

    fn send(&self, kill: fn(Pid, Signal) -> rustix::io::Result<()>, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill(pid, signal).unwrap();
        // One thread takes the signal, and the others go on working until it has had its turn.
        if signal == Signal::STOP {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options)).unwrap();
        }
    }

    /// Writes a line to its standard input.
    pub fn say(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Waits for the next line of its standard output.
    pub fn next_line(&self) -> String {
        self.stdout.recv_timeout(PATIENCE).unwrap_or_else(|cause| {
            panic!("no line came ({cause}); its errors:\n{}", self.errors())
        })
    }

    /// Waits for a line of its standard error that has `text`, and discards those before it.
    pub fn logged(&self, text: &str) -> String {
        let mut lines = std::iter::from_fn(|| self.stderr.recv_timeout(PATIENCE).ok());
        let found = lines.find(|line| line.contains(text));
        found.unwrap_or_else(|| panic!("{text:?} was never logged"))
    }

    fn errors(&self) -> String {
        Vec::from_iter(self.stderr.try_iter()).join("\n")
    }

    /// Closes its input and waits for its end. Gives the status, and the lines of standard output
    /// and standard error that were not read yet.
    pub fn finish(mut self) -> (ExitStatus, Vec<String>, Vec<String>) {
        self.child.stdin.take();
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|lines| {
            let next = || match lines.recv_timeout(PATIENCE) {
                Err(RecvTimeoutError::Timeout) => panic!("it hung:\n{}", self.errors()),
                line => line.ok(),
            };
            std::iter::from_fn(next).collect()
        });
        self.has_exited = true;
        (self.child.wait().unwrap(), stdout, stderr)
    }

    /// [`finish`](Self::finish), for a process that must succeed. Gives its output.
    pub fn succeed(self) -> Vec<String> {
        let (status, stdout, stderr) = self.finish();
        assert!(status.success(), "{status}\n{}", stderr.join("\n"));
        stdout
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.has_exited {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

fn lines_of(stream: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = channel();
    std::thread::spawn(move || {
        let lines = BufReader::new(stream).split(b'\n').map_while(Result::ok);
        for line in lines {
            let _ = sender.send(String::from_utf8_lossy(&line).into_owned());
        }
    });
    lines
}
