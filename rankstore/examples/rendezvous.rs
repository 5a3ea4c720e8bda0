//! Four processes meet through a store, connect in a ring and pass a token round it.
//!
//! ```text
//! cargo run --release --example rendezvous            # rank 0 hosts the store on loopback
//! cargo run --release --example rendezvous -- URL     # any store that processes can share
//! torchrun --nproc-per-node 4 --no-python target/release/examples/rendezvous env://
//! ```
//!
//! With `RANK` and `WORLD_SIZE` set, the process is one rank. Without, it starts four.

use std::env;
use std::process::{ExitCode, Stdio};

use rankstore::{Group, StoreUrl};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RANKS: u32 = 4;

/// Runs one rank, or starts them all.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    let url = env::args().nth(1);
    let outcome = match (env::var("RANK"), env::var("WORLD_SIZE")) {
        (Ok(rank), Ok(size)) => run_rank(url.as_deref().unwrap_or("env://"), &rank, &size).await,
        _ => start_ranks(url).await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rendezvous: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run_rank(url: &str, rank: &str, size: &str) -> Result<()> {
    let (rank, size): (u32, u32) = (rank.parse()?, size.parse()?);
    let store = rankstore::registry()
        .open_url(url_for(url, rank, size)?)
        .await?;

    let mut group = Group::join(store.clone(), "ring", rank, size).await?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?.to_string();
    let addresses = group.all_gather(address.as_bytes()).await?;
    let next = (rank + 1) % size;
    let next_address = String::from_utf8(addresses[next as usize].to_vec())?;
    println!("rank {rank} listens on {address}, and found rank {next} on {next_address}");

    let ring = pass_token(rank, listener, &next_address);
    let token = tokio::time::timeout(store.info().timeout(), ring).await??;
    if rank == 0 {
        println!("the token went round the ring: {token} -> 0");
    }
    // On the hosting rank, this keeps serving until the others have left.
    Ok(store.close().await?)
}

fn url_for(url: &str, rank: u32, size: u32) -> Result<StoreUrl> {
    let mut url = url.parse::<StoreUrl>()?;
    if url.option("timeout").is_none() {
        url = url.with_option("timeout", "30s");
    }
    // All ranks are given one URL, but only one may host.
    if url.option("rank").is_some() {
        url = url.with_option("rank", rank);
    }
    if url.bool_option("serve")? == Some(true) {
        url = url.with_option("serve", rank == 0);
    }
    Ok(url.with_option("world_size", size))
}

/// Each rank adds its number to the token. Gives the token as it arrived.
async fn pass_token(rank: u32, listener: TcpListener, next_address: &str) -> Result<String> {
    let mut next = TcpStream::connect(next_address).await?;
    let (mut previous, _) = listener.accept().await?;
    let mut token = String::new();
    if rank == 0 {
        next.write_all(b"0").await?;
        next.shutdown().await?;
        previous.read_to_string(&mut token).await?;
    } else {
        previous.read_to_string(&mut token).await?;
        next.write_all(format!("{token} -> {rank}").as_bytes())
            .await?;
    }
    Ok(token)
}

async fn start_ranks(url: Option<String>) -> Result<()> {
    let url = match url {
        Some(url) if url.parse::<StoreUrl>()?.scheme() == "hash" => {
            return Err("hash:// lives in one process, so four cannot meet there".into());
        }
        Some(url) => url,
        None => {
            let free = TcpListener::bind("127.0.0.1:0").await?.local_addr()?;
            format!("tcp://{free}?serve=true")
        }
    };
    let mut ranks = Vec::new();
    for rank in 0..RANKS {
        let mut process = Command::new(env::current_exe()?);
        process.arg(&url).stdin(Stdio::null()).kill_on_drop(true);
        process.env("RANK", rank.to_string());
        process.env("WORLD_SIZE", RANKS.to_string());
        let mut process = process.spawn()?;
        ranks.push(async move {
            match process.wait().await? {
                status if status.success() => Result::Ok(()),
                status => Err(format!("rank {rank} failed ({status})").into()),
            }
        });
    }
    futures_util::future::try_join_all(ranks).await.map(drop)
}
