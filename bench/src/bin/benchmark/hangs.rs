//! What it costs to look for hangs: in a worker at all times, and on node 0 for a verdict.

use std::time::Instant;

use store_job::HungJob;
use test_support::{Peer, Torch};

use crate::report::median;

const NODES: u32 = 12_500;

pub fn report(runs: usize) {
    let (job, mut verdict) = (HungJob::new(NODES, 54_321), String::new());
    // It is one thread that never waits, so its CPU time is at most this.
    let seconds = median((0..runs).map(|_| {
        let began = Instant::now();
        verdict = job.verdict().unwrap();
        began.elapsed().as_secs_f64()
    }));
    assert!(verdict.contains("rank 54321 (node-6790) is sleeping"));
    let lines = verdict.lines().count();
    println!(
        "\nThe verdict for {} ranks takes {seconds:.2} s, and has {lines} lines.",
        8 * NODES
    );

    let mut python = Torch(Peer::TlsTorch.locate().unwrap()).python();
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/probe_cost.py"));
    assert!(python.status().unwrap().success());
}
