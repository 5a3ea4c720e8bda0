#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| store_core::properties::check(text));
