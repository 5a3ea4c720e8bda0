#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| store_tcp::check_frames(bytes));
