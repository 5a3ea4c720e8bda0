//! `benchmark [WORD]`: runs each workload on ours and on its peer in turn, and prints a table. With a
//! word, it runs only the workloads that have it in their name. Without, it also draws `RANKSTORE_CHART`.
//! `benchmark growth DIVISOR` prints only the growth tables, with their loads divided, and needs no Python.

mod at_rest;
mod cluster;
mod contenders;
mod growth;
mod hangs;
mod load;
mod members;
mod recovery;
mod report;
mod rows;
mod start_up;
mod workloads;

use std::num::NonZeroUsize;

use contenders::{Contenders, Side};
use report::{Report, median};
use test_support::{Peer, Torch};

const RUNS: usize = 5;
/// For loads that are over in a moment, and that noise would otherwise decide.
const SHORT_RUNS: usize = 25;
/// For those that take a minute.
const LONG_RUNS: usize = 3;

fn run<T>(load: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(load)
}

struct Benchmark {
    servers: Contenders,
    /// Another Python process, since a server occupies the first.
    clients: Contenders,
    word: String,
    report: Report,
}

impl Benchmark {
    /// Prints a row for each of `figures`, which are a name and a unit, unless the workload is left out.
    /// `sample` gives them in that order, and may give more.
    fn compare<const N: usize>(
        &mut self,
        name: &str,
        (peer, runs): (Side, usize),
        figures: &[(&str, &str)],
        sample: impl Fn(&Self, Side) -> [f64; N],
    ) {
        if !name.contains(&self.word) {
            return;
        }
        let samples =
            Vec::from_iter((0..runs).map(|_| [Side::Ours, peer].map(|side| sample(self, side))));
        for (index, (figure, unit)) in figures.iter().enumerate() {
            let medians = [0, 1].map(|side| median(samples.iter().map(|run| run[side][index])));
            let colon = if figure.is_empty() { "" } else { ": " };
            self.report
                .row(format!("{name}{colon}{figure}"), unit, medians);
        }
    }
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["member", url, name, label] => recovery::run_member(url, name, label),
        ["members", address, server, size] => return members::run_members(address, server, size),
        ["growth", divisor] => {
            let divisor = divisor
                .parse()
                .expect("the divisor is a whole number above 0");
            return growth::report(RUNS, divisor);
        }
        [] | [_] => {}
        _ => panic!("give one word; only `growth` takes a divisor"),
    }
    bench::allow_connections(load::CROWD as u64);
    let (servers, clients) = (Contenders::new(), Contenders::new());
    println!(
        "Medians of {RUNS} runs; {LONG_RUNS} for start-up, ranks at rest, agents and members, and {SHORT_RUNS} in rows that say \"from Python\". {}\n",
        clients.setting()
    );
    let mut benchmark = Benchmark {
        servers,
        clients,
        word: arguments.first().cloned().unwrap_or_default(),
        report: Report::begin(),
    };
    benchmark.jobs();
    benchmark.servers();
    benchmark.clients();
    benchmark.files();
    if let (Some(path), "") = (std::env::var_os("RANKSTORE_CHART"), &*benchmark.word) {
        std::fs::write(path, benchmark.report.chart()).unwrap();
    }
    if "a large membership".contains(&benchmark.word) {
        members::report(&benchmark.servers, LONG_RUNS);
    }
    if "growth".contains(&benchmark.word) {
        growth::report(RUNS, NonZeroUsize::MIN);
    }
    if "hangs".contains(&benchmark.word) {
        hangs::report(RUNS);
    }
    if "loader".contains(&benchmark.word) {
        let mut python = Torch(Peer::Frameworks.locate().unwrap()).python();
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/loaders.py"));
        assert!(python.status().unwrap().success());
    }
    if "recovery of members".contains(&benchmark.word) {
        recovery::report_members();
    }
    if "recovery under torchrun".contains(&benchmark.word) {
        recovery::report_torchrun();
    }
}
