//! The `rankstore` command, as a real process.

mod data;
mod serve;
