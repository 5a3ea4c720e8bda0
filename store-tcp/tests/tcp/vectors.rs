//! Replays traffic captured from PyTorch against our server.

use std::collections::BTreeMap;
use std::net::Shutdown;

use serde_json::Value;
use store_tcp::Server;

use crate::raw::Raw;
use crate::upstream::before;

fn vectors(section: &str) -> Vec<Value> {
    let all: Value = serde_json::from_str(include_str!("data/c10d-wire-vectors.json")).unwrap();
    all[section].as_array().unwrap().clone()
}

fn bytes(hex: &Value) -> Vec<u8> {
    hex::decode(hex.as_str().unwrap_or_default()).unwrap()
}

fn server_with_pytorchs_limits() -> Server {
    let builder = Server::builder().max_value_len(8 << 20);
    builder.bind("127.0.0.1:0").unwrap()
}

fn replay_probe(probe: &Value, piece_len: usize) {
    let server = server_with_pytorchs_limits();
    let mut control = Raw::validated(&server);
    let mut connections = BTreeMap::new();
    for step in probe["steps"].as_array().unwrap() {
        let place = format!("{} at {}", probe["name"], step["what"]);
        let name = step["conn"].as_str().unwrap();
        let connection = connections.entry(name).or_insert_with(|| {
            match probe["validated"].as_bool().unwrap() {
                true => Raw::validated(&server),
                false => Raw::connect(&server),
            }
        });
        for piece in bytes(&step["send"]).chunks(piece_len) {
            // The server may hang up before the last piece, which the checks below notice.
            let _ = std::io::Write::write_all(&mut connection.0, piece);
            control.let_server_catch_up();
        }
        match step["action"].as_str() {
            Some("close") => drop(connections.remove(name)),
            Some("shutdown_write") => connection.0.shutdown(Shutdown::Write).unwrap(),
            action => assert_eq!(action, None),
        }
        control.let_server_catch_up();
        connections.retain(|name, connection| {
            let expected = bytes(&step["recv"][name]);
            assert_eq!(connection.receive(expected.len()), expected, "{place}");
            let closed = step["closed"].as_array();
            if closed.is_some_and(|closed| closed.contains(&Value::from(*name))) {
                assert!(connection.is_closed(), "{place}: {name} stayed open");
                return false;
            }
            assert!(connection.is_open_and_silent(), "{place}: {name} got more");
            true
        });
    }
}

fn replay_core_probes(piece_len: usize) {
    let mut probes = vectors("server_probes");
    probes.retain(|probe| probe["class"] == "core");
    assert_eq!(probes.len(), 71);
    probes
        .iter()
        .for_each(|probe| replay_probe(probe, piece_len));
}

#[test]
fn every_core_probe_matches() {
    replay_core_probes(usize::MAX);
}

#[test]
fn every_core_probe_matches_when_sent_a_byte_at_a_time() {
    replay_core_probes(1);
}

#[test]
fn a_stock_clients_calls_get_the_replies_of_pytorchs_server() {
    replay_calls(&server_with_pytorchs_limits());
}

#[test]
fn they_get_the_same_from_an_upstream_and_through_a_relay() {
    let root = server_with_pytorchs_limits();
    for upstream in ["hash://", &root.url()] {
        let builder = before(Server::builder().max_value_len(8 << 20), upstream);
        replay_calls(&builder.bind("127.0.0.1:0").unwrap());
    }
}

fn replay_calls(server: &Server) {
    let mut other = Raw::validated(server);
    let mut connections = Vec::new();
    let calls = vectors("client_calls");
    assert_eq!(calls.len(), 51);
    for call in calls {
        let name = call["name"].as_str().unwrap();
        let mut used = 0;
        if name.starts_with("connect") || name == "clone" {
            used = connections.len();
            connections.push(Raw::connect(server));
        }
        let connection = &mut connections[used];
        for step in call["exchange"].as_array().unwrap() {
            connection.send(&bytes(&step["request"]));
            other.let_server_catch_up();
            other.send(&bytes(&step["other_connection"]));
            let mut expected = bytes(&step["reply"]);
            let mut reply = connection.receive(expected.len());
            if name.ends_with("list_keys") {
                // The keys come in no set order.
                expected.sort_unstable();
                reply.sort_unstable();
            }
            assert_eq!(reply, expected, "{name}");
            if !step["server_closes"].is_null() {
                assert!(connection.is_closed(), "{name}");
            }
        }
    }
}
