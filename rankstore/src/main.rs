//! The `rankstore` command.

fn main() -> std::process::ExitCode {
    rankstore::cli::main(std::env::args_os().collect()).into()
}
