//! The `rankstore` command.

fn main() -> std::process::ExitCode {
    rankstore::run_command(&rankstore::registry())
}
