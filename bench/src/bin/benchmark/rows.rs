//! The rows of the main table.

use std::net::SocketAddr;

use bench::Watched;

use crate::contenders::Side::{self, Ours, PyTorch, Redis};
use crate::load::{self, CROWD, Usage};
use crate::{Benchmark, LONG_RUNS, RUNS, SHORT_RUNS, at_rest, run, start_up};

impl Benchmark {
    /// `load` gives the `figures` of a fresh server.
    fn on_server<const N: usize>(
        &mut self,
        name: &str,
        against: (Side, usize),
        figures: &[(&str, &str)],
        load: impl AsyncFn(SocketAddr, Watched, Side) -> [f64; N],
    ) {
        self.compare(name, against, figures, |this, side| {
            (this.servers).with_server(side, |address, process| run(load(address, process, side)))
        });
    }

    pub fn jobs(&mut self) {
        let name = "Start-up of 100,000 through relays, against 16,000 directly";
        let figures = [
            ("the root's CPU for each rank", "µs"),
            ("its memory for each rank", "KiB"),
            ("its CPU in all", "s"),
            ("its memory in all", "MiB"),
        ];
        self.on_server(
            name,
            (PyTorch, LONG_RUNS),
            &figures,
            async |root, process, side| {
                let (ranks, Usage { cpu, mib, .. }) = match side {
                    Ours => (100_000, start_up::as_relays(root, process, 100_000).await),
                    _ => (CROWD, start_up::directly(root, process, CROWD).await),
                };
                [
                    cpu * 1e6 / ranks as f64,
                    mib * 1024.0 / ranks as f64,
                    cpu,
                    mib,
                ]
            },
        );

        let name = "Start-up of 4,096 through real relays, against ours without";
        let figures = [
            ("the root's connections", ""),
            ("the root's requests", ""),
            ("its CPU for each rank", "µs"),
            ("the relays' CPU for each rank", "µs"),
        ];
        self.compare(name, (PyTorch, LONG_RUNS), &figures, |this, side| {
            (this.servers).with_server(Ours, |root, process| {
                run(start_up::traffic(root, process, 4096, side == Ours))
            })
        });

        let name = "A second at rest of 100,000 through relays, against 16,000 directly";
        let figures = [
            ("the root's CPU for each rank", "µs"),
            ("its CPU in all", "s"),
        ];
        self.on_server(
            name,
            (PyTorch, LONG_RUNS),
            &figures,
            async |root, process, side| {
                let (ranks, cpu) = match side {
                    Ours => (100_000, at_rest::as_relays(root, process, 100_000).await),
                    _ => (CROWD, at_rest::directly(root, process, CROWD).await),
                };
                [cpu * 1e6 / ranks as f64, cpu]
            },
        );

        let name = "A second at rest of 4,096 through real relays, against ours without";
        let figures = [
            ("the root's requests", ""),
            ("its CPU", "ms"),
            ("the relays' CPU", "ms"),
        ];
        self.compare(name, (PyTorch, LONG_RUNS), &figures, |this, side| {
            (this.servers).with_server(Ours, |root, process| {
                run(at_rest::traffic(root, process, 4096, side == Ours))
            })
        });

        let name = "256 agents, against c10d's";
        let figures = [
            ("CPU to form, with the store's", "s"),
            ("bytes each second at rest", "KiB"),
        ];
        self.compare(name, (PyTorch, LONG_RUNS), &figures, |this, side| {
            this.servers.with_server(side, |address, server| {
                let before = server.cpu_seconds();
                let of_agents = this.clients.in_python("agents", side, &address.to_string());
                let cpu = of_agents + server.cpu_seconds() - before;
                [
                    cpu,
                    this.clients.ask("rest").parse::<f64>().unwrap() / 1024.0,
                ]
            })
        });
    }

    pub fn servers(&mut self) {
        let all = |usage: Usage| [usage.cpu, usage.wall, usage.mib];
        let figures = [("CPU", "s"), ("wall", "s"), ("memory", "MiB")];
        for (name, ranks, is_shuffled) in [
            ("All-gather by 1,024", 1024, false),
            ("All-gather by 2,048", 2048, false),
            ("All-gather by 2,048, each in its own order", 2048, true),
        ] {
            self.on_server(
                name,
                (PyTorch, RUNS),
                &figures,
                async |address, process, _| {
                    all(load::all_gather(address, process, ranks, is_shuffled).await)
                },
            );
        }
        let name = "256 get one value of 1 MiB";
        self.on_server(
            name,
            (PyTorch, RUNS),
            &figures,
            async |address, process, _| all(load::one_large_value(address, process).await),
        );
        for (name, peer, depth) in [
            ("ADD and GET, 64 deep", PyTorch, 64),
            ("ADD and GET, 64 deep, against Redis", Redis, 64),
            ("ADD and GET, one in flight", PyTorch, 1),
        ] {
            let figures = [("CPU", "µs"), ("wall", "µs")];
            self.on_server(
                name,
                (peer, RUNS),
                &figures,
                async |address, process, side| {
                    all(load::add_and_get(address, process, side, depth).await)
                },
            );
        }
        let name = "16,000 connect and pass five barriers";
        let figures = [("CPU", "s"), ("wall", "s"), ("memory for each", "KiB")];
        self.on_server(
            name,
            (PyTorch, RUNS),
            &figures,
            async |address, process, _| {
                let usage = load::barriers(address, process).await;
                [usage.cpu, usage.wall, usage.mib * 1024.0 / CROWD as f64]
            },
        );
    }

    pub fn clients(&mut self) {
        for (name, call) in [
            ("`get` from Python over TCP", "get wall"),
            ("`add` from Python over TCP", "add wall"),
            ("`add` from Python over TCP: the caller's CPU", "add CPU"),
            ("`set` from Python over TCP", "set wall"),
        ] {
            self.compare(name, (PyTorch, SHORT_RUNS), &[("", "µs")], |this, side| {
                this.servers.with_server(side, |address, _| {
                    [(this.clients).in_python(
                        "microseconds",
                        side,
                        &format!("tcp://{address} {call}"),
                    )]
                })
            });
        }
        let name = "`get` from Python, `hash://` against HashStore";
        self.compare(name, (PyTorch, SHORT_RUNS), &[("", "µs")], |this, side| {
            [(this.clients).in_python("microseconds", side, "hash:// get wall")]
        });
        let name = "`add` by 64 tasks (or threads) on one handle";
        self.compare(name, (PyTorch, RUNS), &[("", "µs")], |this, side| {
            this.servers.with_server(side, |address, _| match side {
                Ours => [run(load::tasks_adding(address))],
                _ => {
                    [
                        (this.clients).in_python(
                            "threads_adding",
                            side,
                            &format!("tcp://{address}"),
                        ),
                    ]
                }
            })
        });
        for call in ["join", "all_gather"] {
            let name = format!("`Group::{call}` by 2,048, against the stock all-gather");
            self.on_server(
                &name,
                (PyTorch, RUNS),
                &[("", "s")],
                async |address, process, side| {
                    [match (side, call) {
                        (Ours, "join") => load::group_join(address, 2048).await.1,
                        (Ours, _) => load::group_all_gather(address, 2048).await,
                        _ => load::all_gather(address, process, 2048, false).await.wall,
                    }]
                },
            );
        }
        let name = "Joining a server that is 3 s late, worst of 20";
        self.compare(name, (PyTorch, RUNS), &[("", "s")], |this, side| {
            let (_reserved, port) = test_support::reserve_port();
            [this.clients.in_python("late_join", side, &port.to_string())]
        });
    }

    pub fn files(&mut self) {
        for (name, function, unit) in [
            ("`file://`: waking another process", "file_wake", "ms"),
            ("`file://`: opening 100,000 records", "file_open", "ms"),
            (
                "`file://`: an `add`, of eight processes at once",
                "file_adds",
                "µs",
            ),
        ] {
            self.compare(name, (PyTorch, RUNS), &[("", unit)], |this, side| {
                let folder = tempfile::tempdir().unwrap();
                let url = format!("file://{}/store", folder.path().display());
                [this.clients.in_python(function, side, &url)]
            });
        }
    }
}
