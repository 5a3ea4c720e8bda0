//! `benchmark [WORD]`: runs each workload on ours and on its peer in turn, and prints a table. With a
//! word, it runs only the workloads that have it in their name. Without, it also draws `RANKSTORE_CHART`.

mod contenders;
mod growth;
mod load;
mod report;

use std::net::SocketAddr;

use bench::Watched;
use contenders::{Contenders, Side};
use load::Usage;
use report::Target::{self, Ratio, Under};
use report::{Report, median};

const RUNS: usize = 5;
/// For loads that are over in a moment, and that noise would otherwise decide.
const SHORT_RUNS: usize = 25;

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
    /// The medians of ours and of the peer, unless the workload is left out.
    fn medians<const N: usize>(
        &self,
        name: &str,
        peer: Side,
        sample: impl Fn(&Self, Side) -> [f64; N],
    ) -> Option<[[f64; 2]; N]> {
        let runs = if name.contains("from Python") {
            SHORT_RUNS
        } else {
            RUNS
        };
        let runs = name.contains(&self.word).then_some(0..runs)?;
        let samples =
            Vec::from_iter(runs.map(|_| [Side::Ours, peer].map(|side| sample(self, side))));
        Some(std::array::from_fn(|figure| {
            [0, 1].map(|side| median(samples.iter().map(|run| run[side][figure])))
        }))
    }

    fn server(
        &mut self,
        name: &str,
        peer: Side,
        [cpu_target, memory_target]: [Target; 2],
        load: impl AsyncFn(SocketAddr, Watched, Side) -> Usage,
    ) {
        let sample = |this: &Self, side| {
            let usage = this
                .servers
                .with_server(side, |address, process| run(load(address, process, side)));
            [usage.cpu, usage.wall, usage.mib]
        };
        let Some([cpu, wall, memory]) = self.medians(name, peer, sample) else {
            return;
        };
        let unit = if name.starts_with("ADD") { "µs" } else { "s" };
        self.report
            .row(format!("{name}: CPU"), unit, cpu, cpu_target);
        self.report
            .row(format!("{name}: wall"), unit, wall, Target::None);
        if name.contains("barriers") {
            let each = memory.map(|mib| mib * 1024.0 / load::CROWD as f64);
            self.report.row(
                format!("{name}: memory for each"),
                "KiB",
                each,
                memory_target,
            );
        } else if !matches!(memory_target, Target::None) {
            self.report
                .row(format!("{name}: memory"), "MiB", memory, memory_target);
        }
    }

    fn client(
        &mut self,
        name: &str,
        unit: &str,
        target: Target,
        sample: impl Fn(&Self, Side) -> f64,
    ) {
        if let Some([figures]) =
            self.medians(name, Side::PyTorch, |this, side| [sample(this, side)])
        {
            self.report.row(name.into(), unit, figures, target);
        }
    }

    fn servers(&mut self) {
        for (name, ranks, is_shuffled, targets) in [
            ("All-gather by 1,024", 1024, false, [5.0, 10.0]),
            ("All-gather by 2,048", 2048, false, [5.0, 10.0]),
            (
                "All-gather by 2,048, each in its own order",
                2048,
                true,
                [2.0, 4.0],
            ),
        ] {
            let load = async |address, process, _| {
                load::all_gather(address, process, ranks, is_shuffled).await
            };
            self.server(name, Side::PyTorch, targets.map(Ratio), load);
        }
        let load = async |address, process, _| load::one_large_value(address, process).await;
        self.server(
            "256 get one value of 1 MiB",
            Side::PyTorch,
            [Ratio(3.0), Under(16.0)],
            load,
        );
        for (name, peer, depth, ratio) in [
            ("ADD and GET, 64 deep", Side::PyTorch, 64, 10.0),
            ("ADD and GET, 64 deep, against Redis", Side::Redis, 64, 1.0),
            ("ADD and GET, one in flight", Side::PyTorch, 1, 1.0),
        ] {
            let load = async |address, process, side| {
                load::add_and_get(address, process, side, depth).await
            };
            self.server(name, peer, [Ratio(ratio), Target::None], load);
        }
        let load = async |address, process, _| load::barriers(address, process).await;
        self.server(
            "16,000 connect and pass five barriers",
            Side::PyTorch,
            [Ratio(1.0), Under(2.0)],
            load,
        );
    }

    fn clients(&mut self) {
        for (name, call, target) in [
            ("`get` from Python over TCP", "get wall", Ratio(1.5)),
            ("`add` from Python over TCP", "add wall", Ratio(1.0)),
            (
                "`add` from Python over TCP: the caller's CPU",
                "add CPU",
                Target::None,
            ),
            ("`set` from Python over TCP", "set wall", Target::None),
        ] {
            self.client(name, "µs", target, |this, side| {
                this.servers.with_server(side, |address, _| {
                    (this.clients).in_python(
                        "microseconds",
                        side,
                        &format!("tcp://{address} {call}"),
                    )
                })
            });
        }
        self.client(
            "`get` from Python, `hash://` against HashStore",
            "µs",
            Target::None,
            |this, side| {
                this.clients
                    .in_python("microseconds", side, "hash:// get wall")
            },
        );
        self.client(
            "`add` by 64 tasks (or threads) on one handle",
            "µs",
            Ratio(5.0),
            |this, side| {
                this.servers.with_server(side, |address, _| match side {
                    Side::Ours => run(load::tasks_adding(address)),
                    _ => this
                        .clients
                        .ask(&format!("threads_adding tcp://{address}"))
                        .parse()
                        .unwrap(),
                })
            },
        );
        self.client(
            "`Group::all_gather` by 2,048, against the stock way",
            "s",
            Ratio(8.0),
            |this, side| {
                this.servers
                    .with_server(side, |address, process| match side {
                        Side::Ours => run(load::group_all_gather(address, 2048)),
                        _ => run(load::all_gather(address, process, 2048, false)).wall,
                    })
            },
        );
        self.client(
            "Joining a server that is 3 s late, worst of 20",
            "s",
            Under(0.5),
            |this, side| {
                let (_reserved, port) = test_support::reserve_port();
                this.clients.in_python("late_join", side, &port.to_string())
            },
        );
        for (name, function, unit, ratio) in [
            ("`file://`: waking another process", "file_wake", "ms", 3.0),
            (
                "`file://`: opening 100,000 records",
                "file_open",
                "ms",
                10.0,
            ),
            (
                "`file://`: an `add`, of eight processes at once",
                "file_adds",
                "µs",
                2.0,
            ),
        ] {
            self.client(name, unit, Ratio(ratio), |this, side| {
                let folder = tempfile::tempdir().unwrap();
                (this.clients).in_python(
                    function,
                    side,
                    &format!("file://{}/store", folder.path().display()),
                )
            });
        }
    }
}

fn main() {
    bench::allow_connections(load::CROWD as u64);
    let (servers, clients) = (Contenders::new(), Contenders::new());
    println!(
        "Medians of {RUNS} runs, or {SHORT_RUNS} in rows that say \"from Python\". {}\n",
        clients.setting()
    );
    let mut benchmark = Benchmark {
        servers,
        clients,
        word: std::env::args().nth(1).unwrap_or_default(),
        report: Report::begin(),
    };
    benchmark.servers();
    benchmark.clients();
    if "growth".contains(&benchmark.word) {
        growth::report(RUNS);
    }
    if let (Some(path), "") = (std::env::var_os("RANKSTORE_CHART"), &*benchmark.word) {
        std::fs::write(path, benchmark.report.chart()).unwrap();
    }
}
