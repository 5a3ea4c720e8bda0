//! Three processes train together, and a fourth stands by. One is killed. The others name it, and go on with
//! the spare in its place.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use rankstore::blocking::{Generation, Group, Membership};
use rankstore::{ErrorKind, Member, Server};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SIZE: u32 = 3;

fn main() -> Result<()> {
    match &Vec::from_iter(env::args().skip(1))[..] {
        [] => start_and_kill(),
        [url, label] => Ok(run_node(url, label)?),
        _ => Err("give no argument, or a store's URL and a label to run one node".into()),
    }
}

fn run_node(url: &str, label: &str) -> rankstore::Result<()> {
    let mut membership = Membership::open(url, "trainers", SIZE..=SIZE, |membership| {
        membership
            .with_label(label)
            .with_ttl(Duration::from_secs(2))
    })?;
    loop {
        // A spare waits here.
        let generation = membership.join()?;
        match train(label, &generation) {
            Err(error) if error.kind() == ErrorKind::Aborted => println!("{label}: {error}"),
            done => break done?,
        }
    }
    println!("{label}: done");
    membership.leave()
}

/// The first generation trains until something stops it, and later ones finish.
fn train(label: &str, generation: &Generation) -> rankstore::Result<()> {
    let (number, rank) = (generation.number(), generation.rank());
    let mut group = Group::join_on(
        generation.store(),
        "all",
        Member::new(rank, generation.size())?,
    )?;
    println!("{label}: rank {rank} of {SIZE} in generation {number}");
    for _step in 0..if number == 1 { u64::MAX } else { 10 } {
        thread::sleep(Duration::from_millis(50));
        group.barrier()?;
    }
    Ok(())
}

/// A process that does not outlive this one's failure.
struct Node(Child);

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn start_and_kill() -> Result<()> {
    let server = Server::builder().bind("127.0.0.1:0")?;
    let (from_nodes, to_us) = std::io::pipe()?;
    let start = |label: &str| -> Result<Node> {
        let mut node = Command::new(env::current_exe()?);
        Ok(Node(
            node.args([&server.url(), label])
                .stdin(Stdio::null())
                .stdout(to_us.try_clone()?)
                .spawn()?,
        ))
    };
    let [first, victim, last] = [start("node-a")?, start("node-b")?, start("node-c")?];
    let mut lines = BufReader::new(from_nodes).lines();
    for line in lines.by_ref().take(SIZE as usize) {
        println!("{}", line?);
    }
    let spare = start("spare")?;
    drop(to_us);

    println!("--- kill -9 node-b");
    drop(victim);
    for line in lines {
        println!("{}", line?);
    }
    for mut node in [first, spare, last] {
        if !node.0.wait()?.success() {
            return Err("a node has failed".into());
        }
    }
    Ok(())
}
