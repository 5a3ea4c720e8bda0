//! Three trainer processes fit a line by averaged gradients. One leaves midway, and the fit goes on.
//!
//! ```text
//! cargo run --release --example parameter_server
//! ```

use std::env;
use std::process::Stdio;

use rankstore::{Contributions, Delivery, FanIn};
use tokio::process::Command;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
/// A slope and an intercept, or the gradient of the loss by each.
type Line = [f64; 2];

const TRUTH: Line = [3.0, -1.0];
const ROUNDS: u64 = 60;
const LEARNING_RATE: f64 = 0.5;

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
    let mut trainers = Vec::new();
    for trainer in 0..3 {
        let mut process = Command::new(env::current_exe()?);
        process
            .args([&url, &trainer.to_string()])
            .stdin(Stdio::null());
        trainers.push(process.kill_on_drop(true).spawn()?);
    }
    let rounds = FanIn::new(store.clone(), "fit", 3)?;
    let mut line = [0.0; 2];
    for round in 0..ROUNDS {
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
    Ok(store.close().await?)
}

async fn train(url: &str, trainer: u32) -> Result<()> {
    let store = rankstore::open(url).await?;
    let rounds = FanIn::new(store.clone(), "fit", 3)?;
    let mut line = [0.0; 2];
    for round in 0..ROUNDS {
        if trainer == 2 && round == 15 {
            rounds.set_fan_in(2).await?;
            println!("trainer {trainer} leaves");
            break;
        }
        let [slope, intercept] = gradient(line, trainer).map(f64::to_le_bytes);
        let values = [("slope", &slope[..]), ("intercept", &intercept[..])];
        if rounds.send(round, &trainer.to_string(), &values).await? == Delivery::Missed {
            println!("trainer {trainer} missed round {round}");
        }
        let result = rounds.recv(round).await?;
        line = Vec::from_iter(decode(&result.value))
            .try_into()
            .map_err(|_| "not a line")?;
    }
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
