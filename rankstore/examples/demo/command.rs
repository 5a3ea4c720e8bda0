//! The `rankstore` command, with `demo://` among its schemes.
//!
//! ```text
//! cargo run --example demo_command -- conform demo://127.0.0.1:PORT
//! ```

mod backend;
mod protocol;

fn main() -> std::process::ExitCode {
    rankstore::run_command(&backend::registry())
}
