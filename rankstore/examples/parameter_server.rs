//! Three trainer processes fit a line by averaged gradients. One is killed, and the fit goes on
//! without it. Later a new one takes its place.
//!
//! ```text
//! cargo run --release --example parameter_server
//! ```

use std::env;
use std::process::Stdio;
use std::time::Duration;

use rankstore::{Contributions, Delivery, FanIn, Leasing, StoreExt};
use tokio::process::Command;
use tokio::sync::watch;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
/// A slope and an intercept, or the gradient of the loss by each.
type Line = [f64; 2];

const TRUTH: Line = [3.0, -1.0];
const ROUNDS: u64 = 60;
const LEARNING_RATE: f64 = 0.5;
/// Each trainer holds a lease, which ends this long after its death.
const TTL: Duration = Duration::from_secs(2);

/// Runs one trainer, or the server, which starts them.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> Result<()> {
    match &Vec::from_iter(env::args().skip(1))[..] {
        [url, trainer] => train(url, trainer.parse()?).await,
        _ => serve().await,
    }
}

async fn serve() -> Result<()> {
    let store = rankstore::open("tcp://127.0.0.1:0?serve=true&timeout=60s").await?;
    let url = store.info().url().replace("serve=true&", "");
    let rounds = FanIn::new(store.clone(), "fit", 3)?;
    let (report, living) = watch::channel(0);
    tokio::select! {
        failed = count_trainers(store.capability()?, &rounds, report) => failed?,
        fitted = fit(&url, &rounds, living) => fitted?,
    }
    Ok(store.close().await?)
}

/// Keeps the fan-in at the number of living trainers, so that no round waits for a dead one.
async fn count_trainers(
    store: &dyn Leasing,
    rounds: &FanIn,
    report: watch::Sender<usize>,
) -> Result<()> {
    let mut leases = store.leases("trainers/").await?;
    loop {
        rounds.set_fan_in(leases.len().max(1) as u32).await?;
        report.send_replace(leases.len());
        leases = store.leases_changed(&leases, Duration::MAX).await?;
    }
}

async fn fit(url: &str, rounds: &FanIn, mut living: watch::Receiver<usize>) -> Result<()> {
    let start = |trainer: u32| {
        Command::new(env::current_exe()?)
            .args([url, &trainer.to_string()])
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .spawn()
    };
    let mut trainers = [start(0)?, start(1)?, start(2)?];
    living.wait_for(|count| *count == 3).await?;
    let mut line = [0.0; 2];
    for round in 0..ROUNDS {
        if round == 20 {
            trainers[2].kill().await?;
            println!("trainer 2 is killed");
        } else if round == 40 {
            trainers[2] = start(2)?;
            living.wait_for(|count| *count == 3).await?;
        }
        let step = |gradients: Contributions| {
            for (parameter, name) in line.iter_mut().zip(["slope", "intercept"]) {
                let sum: f64 = gradients
                    .values()
                    .flat_map(|values| decode(&values[name]))
                    .sum();
                *parameter -= LEARNING_RATE * sum / gradients.len() as f64;
            }
            Ok(line.map(f64::to_le_bytes).concat())
        };
        let senders = rounds.serve(round, step).await?.senders.len();
        if round % 10 == 9 {
            println!(
                "round {round}, {senders} trainers: y = {:.3} x {:+.3}",
                line[0], line[1]
            );
        }
    }
    for mut trainer in trainers {
        trainer.wait().await?;
    }
    Ok(())
}

async fn train(url: &str, trainer: u32) -> Result<()> {
    let store = rankstore::open(url).await?;
    let (leasing, name) = (
        store.capability::<dyn Leasing>()?,
        format!("trainers/{trainer}"),
    );
    let lease = leasing.acquire_lease(&name, b"", TTL).await?;
    let _lease = lease.ok_or("this trainer is running already")?;
    let rounds = FanIn::new(store.clone(), "fit", 3)?;
    let first = rounds.open_round().await?;
    println!("trainer {trainer} starts at round {first}");
    for round in first..ROUNDS {
        let line = match round {
            0 => [0.0; 2],
            _ => Vec::from_iter(decode(&rounds.recv(round - 1).await?.value))
                .try_into()
                .map_err(|_| "not a line")?,
        };
        let [slope, intercept] = gradient(line, trainer).map(f64::to_le_bytes);
        let values = [("slope", &slope[..]), ("intercept", &intercept[..])];
        if rounds.send(round, &trainer.to_string(), &values).await? == Delivery::Missed {
            println!("trainer {trainer} missed round {round}");
        }
    }
    // Or its lease would end, and the last round could close without the slowest.
    rounds.recv(ROUNDS - 1).await?;
    Ok(store.close().await?)
}

/// Of the mean squared error, on this trainer's share of thirty points.
fn gradient([slope, intercept]: Line, trainer: u32) -> Line {
    let points = (trainer..30)
        .step_by(3)
        .map(|point| f64::from(point) / 15.0 - 1.0);
    points.fold([0.0; 2], |[by_slope, by_intercept], x| {
        let error = (slope - TRUTH[0]) * x + intercept - TRUTH[1];
        [by_slope + error * x / 5.0, by_intercept + error / 5.0]
    })
}

fn decode(bytes: &[u8]) -> impl Iterator<Item = f64> {
    bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes)
}
