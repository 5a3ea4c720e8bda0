use std::path::Path;
use std::sync::Arc;

use conformance_tests::Faults;
use redis::{FromRedisValue, RedisResult};
use store_core::{Result, async_trait};

use crate::{Certificates, Daemon, Signal, eventually};

/// One `redis-server`, which keeps nothing on disk.
#[derive(Debug)]
pub struct RedisNode {
    /// Its process.
    pub daemon: Daemon,
    password: &'static str,
    arguments: Vec<String>,
}

impl RedisNode {
    /// `settings` gives lines of configuration. An empty password is none.
    pub fn start(
        program: &Path,
        password: &'static str,
        settings: impl Fn(&Daemon) -> String,
    ) -> Self {
        let daemon = Daemon::new(program);
        let settings = settings(&daemon);
        let configuration = format!(
            "bind 127.0.0.1\nport {}\nsave \"\"\nrequirepass \"{password}\"\nmasterauth \"{password}\"\n\
             repl-diskless-sync-delay 0\n{settings}\n",
            daemon.port
        );
        std::fs::write(daemon.folder().join("redis.conf"), configuration).unwrap();
        let mut arguments = vec!["redis.conf".to_owned()];
        arguments.extend(
            settings
                .starts_with("sentinel")
                .then(|| "--sentinel".into()),
        );
        daemon.start(&arguments);
        Self {
            daemon,
            password,
            arguments,
        }
    }

    /// The same, with mutual TLS on its second port.
    pub fn with_tls(
        program: &Path,
        password: &'static str,
        certificates: &Certificates,
        settings: &str,
    ) -> Self {
        let Certificates { ca, cert, key, .. } = certificates;
        Self::start(program, password, |daemon| {
            let port = daemon.second_port;
            format!(
                "{settings}\ntls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\n\
                 tls-key-file {key}"
            )
        })
    }

    /// Runs a command on a connection of its own.
    pub fn run_words<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let url = format!("redis://:{}@{}", self.password, self.daemon.address());
        let mut connection = redis::Client::open(url)?.get_connection()?;
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection)
    }

    fn try_run<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        self.run_words(&Vec::from_iter(command.split(' ')))
    }

    /// Runs a command, split at its spaces, that must succeed.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(command).unwrap()
    }

    /// Waits until the reply to `command` has `text`.
    pub fn until(&self, command: &str, text: &str) {
        eventually(&format!("{command} gives {text}"), || {
            (self.try_run::<String>(command)).is_ok_and(|reply| reply.contains(text))
        });
    }

    /// Kills it, and starts it again from its last `SAVE`.
    pub fn restart(&self) {
        self.daemon.kill();
        self.daemon.start(&self.arguments);
    }

    /// Kills it, and starts it again with no data.
    pub(crate) fn restart_empty(&self) {
        self.daemon.kill();
        let _ = std::fs::remove_file(self.daemon.folder().join("dump.rdb"));
        self.daemon.start(&self.arguments);
    }

    /// How often `command`, in lower case, has run, in scripts too.
    pub fn calls(&self, command: &str) -> u64 {
        let statistics: String = self.run("INFO commandstats");
        let rest = statistics.split_once(&format!("cmdstat_{command}:calls="));
        rest.map_or(0, |(_, rest)| {
            rest.split(',').next().unwrap().parse().unwrap()
        })
    }
}

/// Redis in one of its shapes.
#[derive(Debug)]
pub struct RedisService {
    /// It ends in `?` or `&`, ready for more options.
    pub url: String,
    /// Those that it started with.
    pub masters: Vec<RedisNode>,
    /// Likewise.
    pub replicas: Vec<RedisNode>,
    /// If it has any.
    pub sentinels: Vec<RedisNode>,
    /// If it has TLS.
    pub certificates: Option<Certificates>,
}

fn hosts(nodes: &[RedisNode]) -> String {
    Vec::from_iter(nodes.iter().map(|node| node.daemon.address().to_string())).join(",")
}

impl RedisService {
    /// The password of those that have one.
    pub(crate) const PASSWORD: &str = "hunter2";

    fn of(url: String, masters: Vec<RedisNode>) -> Self {
        Self {
            url,
            masters,
            replicas: Vec::new(),
            sentinels: Vec::new(),
            certificates: None,
        }
    }

    /// One server, open to all.
    pub fn single(program: &Path) -> Self {
        let masters = vec![RedisNode::start(program, "", |_| String::new())];
        Self::of(format!("redis://{}?", hosts(&masters)), masters)
    }

    /// One server, with mutual TLS and a password.
    pub fn with_tls(program: &Path) -> Self {
        let certificates = Certificates::generate();
        let master = RedisNode::with_tls(program, Self::PASSWORD, &certificates, "");
        let (password, port) = (Self::PASSWORD, master.daemon.second_port);
        let url = format!(
            "rediss://:{password}@127.0.0.1:{port}/3?{}&",
            certificates.options()
        );
        Self {
            certificates: Some(certificates),
            ..Self::of(url, vec![master])
        }
    }

    /// A master and two replicas with a password, and three sentinels that fail it over once it has
    /// been silent for `down_after_ms`.
    pub fn with_sentinels(program: &Path, down_after_ms: u32) -> Self {
        let password = Self::PASSWORD;
        let master = RedisNode::start(program, password, |_| String::new());
        let port = master.daemon.port;
        let replica =
            |_| RedisNode::start(program, password, |_| format!("replicaof 127.0.0.1 {port}"));
        let replicas = Vec::from_iter((0..2).map(replica));
        for replica in &replicas {
            replica.until("INFO replication", "master_link_status:up");
        }
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {port} 2\nsentinel auth-pass main {password}\n\
             sentinel down-after-milliseconds main {down_after_ms}\nsentinel failover-timeout main 3000"
        );
        let sentinels =
            Vec::from_iter((0..3).map(|_| RedisNode::start(program, "", |_| settings.clone())));
        for sentinel in &sentinels {
            sentinel.until("INFO sentinel", "slaves=2,sentinels=3");
        }
        let url = format!("redis+sentinel://:{password}@{}/main?", hosts(&sentinels));
        Self {
            replicas,
            sentinels,
            ..Self::of(url, vec![master])
        }
    }

    /// Three masters. If it `fails_over`, each has a replica that takes over within seconds.
    pub fn cluster(program: &Path, fails_over: bool) -> Self {
        let timeout = if fails_over { 2000 } else { 60_000 };
        let start = |_| {
            RedisNode::start(program, "", |daemon| {
                let port = daemon.second_port;
                format!("cluster-enabled yes\ncluster-port {port}\ncluster-node-timeout {timeout}")
            })
        };
        let masters = Vec::from_iter((0..3).map(start));
        let replicas = Vec::from_iter((0..if fails_over { 3 } else { 0 }).map(start));
        let ranges = ["0 5460", "5461 10922", "10923 16383"];
        for ((master, range), epoch) in masters.iter().zip(ranges).zip(1..) {
            master.run::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}"));
            master.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {range}"));
        }
        let nodes = || masters.iter().chain(&replicas);
        for (index, node) in nodes().enumerate() {
            for Daemon {
                port, second_port, ..
            } in nodes().take(index).map(|node| &node.daemon)
            {
                node.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {port} {second_port}"));
            }
        }
        nodes().for_each(|node| node.until("CLUSTER INFO", "cluster_state:ok"));
        for (replica, master) in replicas.iter().zip(&masters) {
            let id: String = master.run("CLUSTER MYID");
            replica.until(&format!("CLUSTER REPLICATE {id}"), "OK");
            replica.until("INFO replication", "master_link_status:up");
            masters
                .iter()
                .for_each(|node| node.until("CLUSTER NODES", &format!("slave {id}")));
        }
        let url = format!("redis+cluster://{}?", hosts(&masters));
        Self {
            replicas,
            ..Self::of(url, masters)
        }
    }

    /// Closes the connection of every client.
    pub fn cut_connections(&self) {
        for master in &self.masters {
            master.run::<()>("CLIENT KILL TYPE normal");
            master.run::<()>("CLIENT KILL TYPE pubsub");
        }
    }

    /// The suite's fault hooks, which act on the masters' processes.
    pub fn faults(self: &Arc<Self>) -> impl Faults + use<> {
        RedisFaults(Arc::clone(self))
    }
}

struct RedisFaults(Arc<RedisService>);

impl RedisFaults {
    fn signal(&self, signal: Signal) -> Result<()> {
        self.0
            .masters
            .iter()
            .for_each(|master| master.daemon.signal(signal));
        Ok(())
    }
}

#[async_trait]
impl Faults for RedisFaults {
    async fn cut_connections(&self) -> Result<()> {
        tokio::task::block_in_place(|| self.0.cut_connections());
        Ok(())
    }

    async fn stall(&self) -> Result<()> {
        self.signal(Signal::STOP)
    }

    async fn resume(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    async fn restart_empty(&self) -> Result<()> {
        tokio::task::block_in_place(|| self.0.masters.iter().for_each(RedisNode::restart_empty));
        Ok(())
    }
}
