//! Who gets in to a server that has a token.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use store_core::{ErrorKind, StoreExt};
use store_proto::handshake::greeting;
use store_tcp::{Server, ServerBuilder, admit_this_machine};
use test_support::{Certificates, assert_fails, patiently};

use crate::native::status;
use crate::raw::{Raw, VALIDATE, field, request};
use crate::{open, server, try_open};

const TOKEN: &str = "hunter2-hunter2-hunter2";

fn closed(builder: ServerBuilder) -> Server {
    builder.token(TOKEN).unwrap().bind("127.0.0.1:0").unwrap()
}

fn with(token: &str, server: &Server) -> String {
    format!("tcp://:{token}@{}?timeout=none", server.local_addr())
}

fn serves_stock_clients(server: &Server) -> bool {
    let mut stock = Raw::connect(server);
    stock.send(&[VALIDATE, b"\x0dping"].concat());
    let mut reply = [0; 4];
    stock.0.read_exact(&mut reply).is_ok() && &reply == b"ping"
}

#[test]
fn only_the_token_gets_in_and_any_other_fails_at_once() {
    let certificates = Certificates::generate();
    let secure = Server::builder().tls(&certificates.ca, &certificates.cert, &certificates.key);
    for (builder, options) in [
        (Server::builder(), "protocol=native".into()),
        (Server::builder(), "protocol=c10d".into()),
        (secure, certificates.options()),
    ] {
        let server = closed(builder);
        let url = |login: &str| {
            format!(
                "tcp://{login}{}?timeout=none&{options}",
                server.local_addr()
            )
        };
        patiently(async {
            for login in [
                format!(":{TOKEN}@"),
                format!("{TOKEN}@"),
                format!(":{TOKEN}%0A@"),
            ] {
                let (store, other) = (open(url(&login)).await, open(url(&login)).await);
                // Over c10d, a wait takes a connection of its own.
                let (got, _) = tokio::join!(store.get(&login), other.set(&login, b"v"));
                assert_eq!(got.unwrap(), "v");
                assert!(!format!("{:?}", store.info()).contains("hunter2"));
            }
            for (login, kind, why) in [
                ("", ErrorKind::CredentialsRefused, "set RANKSTORE_TOKEN"),
                (
                    ":hunter2@",
                    ErrorKind::CredentialsRefused,
                    "does not know the token",
                ),
                ("me:hunter2@", ErrorKind::BadUrl, "tcp://:TOKEN@"),
            ] {
                let error = assert_fails(try_open(url(login)).await.map(drop), kind, why);
                assert!(!error.contains("hunter2"), "{error}");
            }
        });
    }
}

#[test]
fn a_stock_client_gets_in_only_from_an_allowed_address_however_long_it_is_silent() {
    let server = closed(Server::builder().allow("10.0.0.0/8").unwrap());
    let mut stock = Raw::connect(&server);
    stock.send(&[VALIDATE, &request(0x01, &[b"/k", b"v"])].concat());
    assert!(stock.is_closed());
    patiently(async {
        let status = status(&open(with(TOKEN, &server)).await).await;
        assert_eq!((status.keys, status.dropped["token"]), (0, 1));
    });

    let builder = Server::builder().handshake_timeout(Duration::from_secs(1));
    let server = closed(builder.allow("127.0.0.1").unwrap());
    let mut slow = Raw::validated(&server);
    assert!(Raw::connect(&server).is_closed() && serves_stock_clients(&server));
    slow.send(&[request(0x01, &[b"/k", b"v"]), request(0x03, &[b"/k"])].concat());
    assert_eq!(slow.receive(9), field(b"v"));
    patiently(async {
        for url in [server.url(), with(TOKEN, &server)] {
            assert_eq!(open(url).await.get("k").await.unwrap(), "v");
        }
        let wrong = try_open(with("wrong", &server)).await.map(drop);
        assert_fails(wrong, ErrorKind::CredentialsRefused, "token");
    });
}

#[test]
fn a_server_that_lacks_the_token_is_refused_too() {
    let server = server();
    let opened = patiently(try_open(with(TOKEN, &server))).map(drop);
    assert_fails(opened, ErrorKind::CredentialsRefused, "asks for none");
}

/// Passes one connection on, and gives what the client and the server have sent.
fn tap(listener: TcpListener, server: SocketAddr) -> [Vec<u8>; 2] {
    let (client, server) = (
        listener.accept().unwrap().0,
        TcpStream::connect(server).unwrap(),
    );
    let copy = |(mut from, mut to): (&TcpStream, &TcpStream)| {
        let (mut seen, mut piece) = (Vec::new(), [0; 1024]);
        while let Ok(len @ 1..) = from.read(&mut piece) {
            seen.extend(&piece[..len]);
            let _ = to.write_all(&piece[..len]);
        }
        let _ = to.shutdown(std::net::Shutdown::Write);
        seen
    };
    std::thread::scope(|scope| {
        let ways = [(&client, &server), (&server, &client)];
        (ways.map(|way| scope.spawn(move || copy(way)))).map(|copying| copying.join().unwrap())
    })
}

#[test]
fn the_token_never_travels_and_what_does_is_good_only_once() {
    let server = closed(Server::builder());
    let (listener, address) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        server.local_addr(),
    );
    let url = format!(
        "tcp://:{TOKEN}@{}?protocol=c10d",
        listener.local_addr().unwrap()
    );
    let tapping = std::thread::spawn(move || tap(listener, address));
    patiently(async { open(url).await.add("counter", 1).await.unwrap() });
    let [sent, received] = tapping.join().unwrap();
    let both = String::from_utf8_lossy(&[&sent[..], &received].concat()).into_owned();
    assert!(both.contains("counter") && !both.contains("hunter2"));

    let mut replayer = Raw::connect(&server);
    replayer.send(&sent[..greeting(true).0.len() + 81]);
    replayer.receive_field();
    assert_eq!(replayer.receive_field(), b"rankstore/refused");
    assert!(replayer.is_closed());
}

#[test]
fn connections_that_prove_nothing_take_no_place_and_no_memory() {
    let server = closed(Server::builder().max_connections(1));
    let stall = |_| {
        let mut stranger = Raw::connect(&server);
        stranger.send(&greeting(true).0);
        stranger.receive_field();
        stranger
    };
    let _strangers = Vec::from_iter((0..50).map(stall));
    patiently(async {
        let status = status(&open(with(TOKEN, &server)).await).await;
        assert_eq!((status.connections, status.memory.buffers), (1, 0));
        assert_eq!(status.dropped["connections"], 0);
    });
}

#[test]
fn only_an_attempts_server_admits_the_machine_of_one_who_asks_with_its_token() {
    let (plain, attempts) = (
        closed(Server::builder()),
        closed(Server::builder().admit_machines()),
    );
    patiently(async {
        let wrong = admit_this_machine(attempts.local_addr(), "wrong").await;
        assert_fails(wrong, ErrorKind::CredentialsRefused, "token");
        // As `rankstore status` comes, from a machine that others use too.
        open(with(TOKEN, &attempts)).await;
        assert!(!serves_stock_clients(&attempts));
        for server in [&plain, &attempts] {
            admit_this_machine(server.local_addr(), TOKEN)
                .await
                .unwrap();
        }
    });
    assert!(serves_stock_clients(&attempts) && !serves_stock_clients(&plain));
}

#[test]
fn a_host_demands_the_token_of_its_url() {
    patiently(async {
        let host = open(format!("tcp://:{TOKEN}@127.0.0.1:0?serve=true")).await;
        let address = host
            .downcast_ref::<store_tcp::TcpStore>()
            .unwrap()
            .hosted_addr()
            .unwrap();
        let stranger = try_open(format!("tcp://{address}")).await.map(drop);
        assert_fails(stranger, ErrorKind::CredentialsRefused, "token");
        let peer = open(format!("tcp://:{TOKEN}@{address}")).await;
        assert_eq!(peer.add("n", 1).await.unwrap(), 1);
    });
}
