//! The `rankstore` command, as a real process.

mod data;
mod group;
mod serve;
mod status;
mod tokens;
mod upstream;
