//! The suite on `hash://`.

use conformance_tests::{Fixture, Hook, Limit, Suite, unique_name};

fn main() -> std::process::ExitCode {
    let suite = Suite::new("hash", || async {
        let registry = test_support::registry(&[store_hash::register]);
        Fixture::from_url(registry, &format!("hash://{}", unique_name()))
    })
    .without_hooks(Hook::ALL)
    .without_limits(&[Limit::KeyLen, Limit::ValueLen, Limit::KeysPerCall]);
    conformance_tests::main([suite.expecting(&test_support::ALL_CAPABILITIES)])
}
