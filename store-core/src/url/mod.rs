//! The URLs that choose and configure a store.

mod duration;
mod endpoint;
mod options;
mod parse;
mod percent;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod secrets;
mod store_url;

pub use duration::parse_duration;
pub use endpoint::Endpoint;
pub use store_url::StoreUrl;
