//! For a public type that is a [`Driven`](crate::backend::Driven) with more to it.

/// Methods of an `async_trait` that hand on the future of the field `driven`, so that none is boxed twice.
#[doc(hidden)]
#[macro_export]
macro_rules! forward_calls {
    ($(fn $method:ident<$($life:lifetime),*>($($name:ident: $type:ty),*) -> $output:ty;)*) => {
        $(fn $method<'this, $($life,)* 'future>(
            &'this self,
            $($name: $type),*
        ) -> std::pin::Pin<Box<dyn Future<Output = $crate::Result<$output>> + Send + 'future>>
        where
            'this: 'future,
            $($life: 'future,)*
            Self: 'future,
        {
            self.driven.$method($($name),*)
        })*
    };
}

/// Implements `Store`, with the given `close` and `as_queues`, and the capabilities of a driver.
#[doc(hidden)]
#[macro_export]
macro_rules! forward_store {
    ($store:ty { $($own:tt)* }) => {
        #[$crate::async_trait]
        impl $crate::Store for $store {
            $($own)*

            $crate::forward_calls! {
                fn set<'a, 'b>(key: &'a str, value: &'b [u8]) -> ();
                fn try_get<'a>(key: &'a str) -> Option<$crate::Bytes>;
                fn add<'a>(key: &'a str, delta: i64) -> i64;
                fn compare_set<'a, 'b, 'c>(key: &'a str, expected: &'b [u8], desired: &'c [u8])
                    -> Option<$crate::Bytes>;
                fn wait_for<'a, 'b>(keys: &'a [&'b str], timeout: std::time::Duration) -> ();
                fn check<'a, 'b>(keys: &'a [&'b str]) -> bool;
                fn multi_get_for<'a, 'b>(keys: &'a [&'b str], timeout: std::time::Duration)
                    -> Vec<$crate::Bytes>;
                fn multi_set<'a, 'b, 'c>(pairs: &'a [(&'b str, &'c [u8])]) -> ();
            }

            fn info(&self) -> &$crate::StoreInfo {
                self.driven.info()
            }

            fn as_key_counting(&self) -> Option<&dyn $crate::KeyCounting> {
                self.driven.as_key_counting().and(Some(self))
            }

            fn as_key_deletion(&self) -> Option<&dyn $crate::KeyDeletion> {
                self.driven.as_key_deletion().and(Some(self))
            }

            fn as_key_listing(&self) -> Option<&dyn $crate::KeyListing> {
                self.driven.as_key_listing().and(Some(self))
            }

            fn as_appending(&self) -> Option<&dyn $crate::Appending> {
                self.driven.as_appending().and(Some(self))
            }

            fn as_prefix_deletion(&self) -> Option<&dyn $crate::PrefixDeletion> {
                self.driven.as_prefix_deletion().and(Some(self))
            }

            fn as_leasing(&self) -> Option<&dyn $crate::Leasing> {
                self.driven.as_leasing().and(Some(self))
            }

            fn find_extension(
                &self,
                request: &$crate::backend::ExtensionRequest,
            ) -> Option<$crate::backend::Extension> {
                self.driven.find_extension(request)
            }
        }

        impl $crate::KeyCounting for $store {
            $crate::forward_calls! { fn num_keys<>() -> u64; }
        }

        impl $crate::KeyDeletion for $store {
            $crate::forward_calls! { fn delete_key<'a>(key: &'a str) -> bool; }
        }

        impl $crate::KeyListing for $store {
            $crate::forward_calls! {
                fn list_keys<'a>(prefix: &'a str) -> Vec<String>;
                fn count_keys<'a>(prefix: &'a str) -> u64;
            }
        }

        impl $crate::PrefixDeletion for $store {
            $crate::forward_calls! { fn delete_prefix<'a>(prefix: &'a str) -> u64; }
        }

        impl $crate::Leasing for $store {
            $crate::forward_calls! {
                fn acquire_lease<'a, 'b>(name: &'a str, value: &'b [u8], ttl: std::time::Duration)
                    -> Option<$crate::Lease>;
                fn leases<'a>(prefix: &'a str) -> $crate::Leases;
                fn leases_changed<'a>(seen: &'a $crate::Leases, timeout: std::time::Duration)
                    -> $crate::Leases;
            }
        }

        impl $crate::Appending for $store {
            $crate::forward_calls! { fn append<'a, 'b>(key: &'a str, bytes: &'b [u8]) -> (); }
        }
    };
}
