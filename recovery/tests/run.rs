//! The README's first command.

use std::process::Command;

#[test]
fn the_others_name_the_dead_and_the_spare_takes_its_rank() {
    let output = Command::new(env!("CARGO_BIN_EXE_recovery"))
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}");
    for line in [
        "node-b: rank 1 of 3 in generation 1",
        "node-a: generation 1 has ended: rank 1 (node-b) has been silent for 2s",
        "node-c: generation 1 has ended: rank 1 (node-b) has been silent for 2s",
        "spare: rank 1 of 3 in generation 2",
        "node-c: rank 2 of 3 in generation 2",
        "spare: done",
    ] {
        assert!(text.contains(line), "{line:?} is not in\n{text}");
    }
}
