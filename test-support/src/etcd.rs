use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Certificates, Daemon, eventually};

/// An etcd cluster on loopback.
#[derive(Debug)]
pub struct EtcdCluster {
    /// Its processes.
    pub members: Vec<Daemon>,
    program: PathBuf,
    control_flags: Vec<String>,
}

impl EtcdCluster {
    /// Starts it with further `flags`, and waits until it has a leader.
    pub fn start(program: &Path, size: usize, flags: &[&str]) -> Self {
        let members = Vec::from_iter((0..size).map(|_| Daemon::new(program)));
        Self::launch(program, members, "http", flags, &[])
    }

    /// One member that demands mutual TLS.
    pub fn with_tls(program: &Path, certificates: &Certificates) -> Self {
        let Certificates { ca, cert, key, .. } = certificates;
        let flags = [
            "--trusted-ca-file",
            ca,
            "--cert-file",
            cert,
            "--key-file",
            key,
        ];
        let control_flags = ["--cacert", ca, "--cert", cert, "--key", key];
        let members = vec![Daemon::new(program)];
        Self::launch(program, members, "https", &flags, &control_flags)
    }

    /// Takes a snapshot of a cluster of one, and starts another from it. `flags` are for
    /// `etcdctl snapshot restore`.
    pub fn restore_snapshot(&self, flags: &[&str]) -> Self {
        let member = Daemon::new(&self.program);
        let (folder, port, peer_url) = (member.folder().display(), member.port, peer_url(&member));
        self.control(&format!("snapshot save {folder}/snapshot"));
        let restore = format!(
            "snapshot restore {folder}/snapshot --data-dir {folder}/m{port}.etcd --name m{port} \
             --initial-cluster m{port}={peer_url} --initial-advertise-peer-urls {peer_url}"
        );
        self.control(&[&[&restore[..]], flags].concat().join(" "));
        Self::launch(&self.program, vec![member], "http", &[], &[])
    }

    /// Starts `etcd grpc-proxy` in front of the cluster.
    pub fn grpc_proxy(&self) -> Daemon {
        let proxy = Daemon::new(&self.program);
        let (hosts, address) = (self.hosts(), proxy.address());
        let arguments = format!("grpc-proxy start --endpoints {hosts} --listen-addr {address}");
        proxy.start(&Vec::from_iter(arguments.split(' ').map(str::to_owned)));
        proxy
    }

    fn launch(
        program: &Path,
        members: Vec<Daemon>,
        scheme: &str,
        flags: &[&str],
        control_flags: &[&str],
    ) -> Self {
        let peers = members
            .iter()
            .map(|member| format!("m{}={}", member.port, peer_url(member)));
        let peers = Vec::from_iter(peers).join(",");
        for member in &members {
            let (client_url, peer_url) =
                (format!("{scheme}://{}", member.address()), peer_url(member));
            let arguments = format!(
                "--name m{} --listen-client-urls {client_url} --advertise-client-urls {client_url} \
                 --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url} \
                 --initial-cluster {peers} --unsafe-no-fsync",
                member.port
            );
            let arguments = arguments.split(' ').chain(flags.iter().copied());
            member.start(&Vec::from_iter(arguments.map(str::to_owned)));
        }
        let cluster = Self {
            members,
            program: program.to_owned(),
            control_flags: control_flags.iter().map(|flag| flag.to_string()).collect(),
        };
        eventually("etcd is healthy", || {
            cluster.try_control("endpoint health").is_ok()
        });
        cluster
    }

    fn hosts(&self) -> String {
        Vec::from_iter(
            self.members
                .iter()
                .map(|member| member.address().to_string()),
        )
        .join(",")
    }

    /// It ends in `?`, ready for options.
    pub fn url(&self) -> String {
        format!("etcd://{}?", self.hosts())
    }

    fn try_control(&self, command: &str) -> Result<String, String> {
        let mut etcdctl = Command::new(self.program.with_file_name("etcdctl"));
        etcdctl
            .args(["--endpoints", &self.hosts()])
            .args(&self.control_flags);
        let output = etcdctl.args(command.split(' ')).output().unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
        }
    }

    /// Runs `etcdctl` with a command that is split at its spaces, and gives its output.
    #[track_caller]
    pub fn control(&self, command: &str) -> String {
        self.try_control(command).unwrap()
    }

    /// The member that leads now. All must be up.
    pub fn leader(&self) -> &Daemon {
        let status = self.control("endpoint status");
        let leads = |line: &&str| line.split(", ").nth(4) == Some("true");
        let line = status.lines().find(leads).expect("a leader");
        let is_it = |member: &&Daemon| line.starts_with(&format!("{},", member.address()));
        self.members.iter().find(is_it).unwrap()
    }
}

fn peer_url(member: &Daemon) -> String {
    format!("http://127.0.0.1:{}", member.second_port)
}
