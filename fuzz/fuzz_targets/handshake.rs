#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| store_proto::handshake::properties::check(bytes));
