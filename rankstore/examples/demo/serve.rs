//! The server for `demo://`. It prints its URL, and runs until it is interrupted.
//!
//! ```text
//! cargo run --example demo_server
//! ```

mod protocol;
mod server;

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let (tasks, address) = server::start()?;
    println!("demo://{address}");
    tasks.join_all().await;
    Ok(())
}
