#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| store_proto::c10d::properties::check(bytes));
