//! Where a worker is: the state of its process, and its Python stack.

use std::fmt;

use serde::{Deserialize, Serialize};
use store_core::text::{escaped, shortened};

/// These two keep a verdict small enough for any store.
const MOST_FRAMES: usize = 48;
const LONGEST_NAME: usize = 200;

/// One call on a Python stack. It has no variables.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The path of the source.
    pub file: String,
    /// From 1, or 0 if it is unknown.
    pub line: u32,
    /// The function's name.
    pub function: String,
}

impl Frame {
    fn is_of_python_or_pytorch(&self) -> bool {
        match self.file.rsplit_once("-packages/") {
            Some((_, package)) => {
                package.starts_with("torch/") || package.starts_with("rankstore/")
            }
            None => {
                self.file.starts_with("<frozen ")
                    || ["/lib/python3.", "/lib64/python3."]
                        .iter()
                        .any(|folder| self.file.contains(folder))
            }
        }
    }

    /// Without the file's folder.
    pub(crate) fn brief(&self) -> String {
        let file = self.file.rsplit('/').next().unwrap_or_default();
        escaped(&format!("{file}:{} in {}", self.line, self.function))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{}:{} in {}", self.file, self.line, self.function);
        f.write_str(&escaped(&text))
    }
}

/// The frames of a stack that a script's author can change.
pub(crate) fn own_frames(stack: &[Frame]) -> impl Iterator<Item = &Frame> {
    (stack.iter()).filter(|frame| !frame.is_of_python_or_pytorch())
}

/// What the kernel says of a process's main thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProcessState {
    /// It computes.
    Running,
    /// It waits for something.
    Sleeping,
    /// It waits in the kernel, and cannot be interrupted.
    Blocked,
    /// A signal or a debugger has stopped it.
    Stopped,
    /// It has ended.
    Exited,
    /// Its agent has not said.
    #[default]
    Unknown,
}

impl ProcessState {
    /// Whether the process surely takes no part in any collective.
    pub(crate) fn is_out(self) -> bool {
        matches!(self, Self::Stopped | Self::Exited)
    }

    pub(crate) fn phrase(self) -> &'static str {
        match self {
            Self::Running => "is running",
            Self::Sleeping => "is sleeping",
            Self::Blocked => "is blocked in a disk or a driver",
            Self::Stopped => "is stopped",
            Self::Exited => "has exited",
            Self::Unknown => "cannot be seen",
        }
    }
}

/// Where a worker is. If it waits for a worker of its `DataLoader`, this is where that one is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    /// Of the process.
    pub state: ProcessState,
    /// Of its main thread, the innermost frame first.
    pub stack: Vec<Frame>,
    /// The number of the `DataLoader`'s worker.
    pub loader_worker: Option<u32>,
    /// What could not be read, and why.
    pub missing: Option<String>,
}

impl Place {
    pub(crate) fn unanswered() -> Self {
        Self {
            missing: Some("its agent does not answer".into()),
            ..Self::default()
        }
    }

    pub(crate) fn bounded(mut self) -> Self {
        self.stack.truncate(MOST_FRAMES);
        for frame in &mut self.stack {
            let start = frame.file.len().saturating_sub(LONGEST_NAME);
            frame.file = frame.file.split_off(frame.file.ceil_char_boundary(start));
            frame.function = shortened(&frame.function, LONGEST_NAME);
        }
        self
    }

    /// The line to look at: the innermost that is not Python's or PyTorch's own.
    pub(crate) fn line(&self) -> Option<&Frame> {
        own_frames(&self.stack).next().or(self.stack.first())
    }

    /// What follows the state or the line, in brackets.
    pub(crate) fn remarks(&self) -> String {
        let worker = (self.loader_worker).map(|number| format!("its DataLoader worker {number}"));
        let remarks = worker
            .into_iter()
            .chain(self.missing.as_deref().map(escaped));
        remarks.map(|remark| format!(" ({remark})")).collect()
    }
}
