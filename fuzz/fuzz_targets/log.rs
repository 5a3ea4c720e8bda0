#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| store_file::properties::check(bytes));
