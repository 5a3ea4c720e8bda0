//! What only some stores can do.

mod appending;
mod extension;
mod key_counting;
mod key_deletion;
mod key_listing;
mod leasing;
mod prefix_deletion;
mod queues;

pub use appending::Appending;
pub use extension::{Extension, ExtensionRequest, Scope};
pub use key_counting::KeyCounting;
pub use key_deletion::KeyDeletion;
pub use key_listing::KeyListing;
pub use leasing::Leasing;
pub use prefix_deletion::PrefixDeletion;
pub use queues::Queues;

use crate::Store;

/// An optional ability of a store, as the `dyn` form of its trait. Ask for one with
/// [`StoreExt::capability`](crate::StoreExt::capability).
///
/// Capabilities are fixed when a store is opened, and one that is handed out works. One that another
/// crate defines is an [extension](crate::StoreExt::extension).
pub trait Capability: sealed::Sealed {
    /// The trait's name.
    const NAME: &'static str;

    /// `store` as this capability, if it has it.
    fn of<S: Store + ?Sized>(store: &S) -> Option<&Self>;
}

/// Each capability has an accessor on [`Store`], so only this crate can add one.
mod sealed {
    pub trait Sealed {}
}

macro_rules! capabilities {
    ($($name:ident => $accessor:ident),* $(,)?) => {
        $(impl sealed::Sealed for dyn $name {}

        impl Capability for dyn $name {
            const NAME: &'static str = stringify!($name);

            fn of<S: Store + ?Sized>(store: &S) -> Option<&Self> {
                store.$accessor()
            }
        })*

        pub(crate) fn names_of<S: Store + ?Sized>(store: &S) -> Vec<&'static str> {
            let names = [$(store.$accessor().map(|_| <dyn $name>::NAME)),*];
            names.into_iter().flatten().collect()
        }
    };
}

capabilities! {
    KeyCounting => as_key_counting,
    KeyDeletion => as_key_deletion,
    KeyListing => as_key_listing,
    Appending => as_appending,
    Queues => as_queues,
    PrefixDeletion => as_prefix_deletion,
    Leasing => as_leasing,
}
