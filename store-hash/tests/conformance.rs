//! The suite on `hash://`.

use conformance_tests::{Fixture, Suite, unique_name};

fn main() -> std::process::ExitCode {
    let suite = Suite::new("hash", || async {
        let registry = test_support::registry(&[store_hash::register]);
        Fixture::from_url(registry, &format!("hash://{}", unique_name()))
    });
    conformance_tests::main([suite.expecting(&test_support::ALL_CAPABILITIES)])
}
