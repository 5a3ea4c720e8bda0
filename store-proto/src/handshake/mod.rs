//! How a client proves a token without sending it, before it speaks either protocol.
//!
//! ```text
//! client                      server
//! greeting, with a token  ->
//!                         <-  challenge
//! proof                   ->
//!                         <-  its own proof, or a refusal
//!                         <-  hello
//! ```
//!
//! A server that has no token answers the greeting with its hello.

mod gate;
mod keyring;
mod messages;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod token;

pub use gate::{Gate, Verdict};
pub use keyring::Keyring;
pub use messages::{Answer, Challenge, Nonce, Proof, Purpose, greeting};
pub use token::Token;
