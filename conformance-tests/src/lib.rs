//! The contract of a rankstore backend, as named cases.
//!
//! A backend gives a way to make a fresh store, and says which capabilities it has. It then runs
//! every case that applies to it, those added later included, once directly and once under a
//! `PrefixStore`. Put this in a test target with `harness = false`:
//!
//! ```no_run
//! use conformance_tests::{Fixture, Hook, Suite};
//!
//! fn main() -> std::process::ExitCode {
//!     let suite = Suite::new("hash", || async {
//!         let mut registry = store_core::Registry::new();
//!         store_hash::register(&mut registry);
//!         Fixture::from_url(registry, &format!("hash://{}", conformance_tests::unique_name()))
//!     });
//!     let suite = suite.without_hooks(Hook::ALL).expecting(&[
//!         "KeyCounting", "KeyDeletion", "KeyListing", "Appending", "Queues", "PrefixDeletion", "Leasing",
//!     ]);
//!     conformance_tests::main([suite])
//! }
//! ```

#[macro_use]
mod verdict;

mod case;
mod cases;
mod context;
mod extension;
mod fixture;
mod harness;
mod need;
mod progress;
mod proxied_server;
mod proxy;
mod rule;
mod suite;
mod tracked;

pub use case::{Case, Outcome};
pub use extension::Handles;
pub use fixture::{Faults, Fixture, unique_name};
pub use harness::main;
pub use need::{Hook, Limit};
pub use proxied_server::ProxiedServer;
pub use proxy::Proxy;
pub use suite::{Deviation, Suite};
