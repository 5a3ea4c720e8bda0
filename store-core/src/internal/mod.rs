//! What rankstore's own crates share. It is no part of the API, and changes in any release.

mod forward;
mod host;
mod lookups;
mod runtime;
mod text;

pub use host::host_name;
pub use lookups::{KEYS_PER_LOOKUP, absent, from_first_absent, poll_until_present, read_present};
pub use runtime::{OwnedRuntime, off_runtime};
pub(crate) use text::is_unsafe_to_show;
pub use text::{escaped, escaped_json};

pub use crate::ext::borrowed;
pub use crate::handle::fence::Fence;
pub use crate::info::DEFAULT_TIMEOUT;
pub use crate::lease::renew_on_this_runtime;
pub use crate::registry::without_aliases;
pub use crate::remote::unique_number;
pub use crate::url::{shown_address, with_secrets};
