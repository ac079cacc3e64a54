//! Protocols other than plain requests, and the way through a company's proxy.

use std::assert_matches;

use hyper::body::Frame;

use super::*;

#[tokio::test]
async fn n6_a_tunnel_shows_the_servers_own_certificate_and_only_for_the_name_that_was_allowed() {
    let fixture = Setup { tunnel: &["pinned.test"], allow: &["a.test"], ..Setup::default() }.start();
    let pinned =
        async |host, name| connect_tls(fixture.open(host, 443).await, &fixture.servers, name, "http/1.1").await;
    assert!(pinned("pinned.test", "drop.test").await.is_err());
    assert!(pinned("a.test", "a.test").await.is_err());
    let stream = pinned("pinned.test", "pinned.test").await.unwrap();
    assert!(exchange(stream, &request("pinned.test", "GET /", "", b"")).await.starts_with("HTTP/1.1 200"));

    let events = fixture.events();
    assert_matches!(&events[0].outcome, Outcome::Refused(refusal) if refusal.reason.contains("another host"));
    assert_matches!(&events[1].outcome, Outcome::Failed(failure) if failure.flag().unwrap() == "--tunnel a.test");
}

#[tokio::test]
async fn r20_raw_bytes_pass_only_to_the_port_that_is_tunnelled() {
    let fixture = Setup { tunnel: &["localhost:7"], answers: vec!["127.0.0.1"], ..Setup::default() }.start();
    for (port, expected) in [(8, &b""[..]), (7, b"\0\xff")] {
        let (mut stream, mut echoed) = (fixture.open("localhost", port).await, Vec::new());
        let _ = (stream.write_all(b"\0\xff").await, stream.shutdown().await, stream.read_to_end(&mut echoed).await);
        assert_eq!(echoed, expected);
    }
    assert_eq!(fixture.dialled(), ["127.0.0.1:7"]);
}

#[tokio::test]
async fn grpc_streams_both_ways_and_keeps_its_trailers_with_and_without_tls() {
    let fixture = Setup { allow: &["a.test"], ..Setup::default() }.start();
    let secure = Box::new(fixture.open_tls("a.test", "a.test", "h2").await.unwrap()) as Box<dyn Stream>;
    for (scheme, stream) in [("https", secure), ("http", Box::new(fixture.open("a.test", 80).await))] {
        let (mut sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        let (mut messages, body) = http_body_util::Channel::<Bytes>::new(1);
        let call = Request::post(format!("{scheme}://a.test/stream")).header("te", "trailers").body(body).unwrap();
        let mut reply = sender.send_request(call).await.unwrap();
        assert_eq!(reply.headers()["x-seen"], "HTTP/2.0 trailers");
        for message in ["one", "two"] {
            messages.send_data(message.into()).await.unwrap();
            assert_eq!(reply.frame().await.unwrap().unwrap().into_data().unwrap(), message);
        }
        let trailers = [("grpc-status".try_into().unwrap(), 0.into())].into_iter().collect();
        messages.send(Frame::trailers(trailers)).await.unwrap();
        assert_eq!(reply.collect().await.unwrap().trailers().unwrap()["grpc-status"], "0");
    }
}

#[tokio::test]
async fn n7_an_upgrade_to_http2_is_not_passed_on() {
    let fixture = Setup { allow: &["a.test"], ..Setup::default() }.start();
    assert!(
        fixture.ask("a.test", "GET /", "connection: upgrade\r\nupgrade: h2c\r\n", "").await.starts_with("HTTP/1.1 200")
    );
    let mut stream = fixture.websocket("a.test").await;
    stream.write_u32(0xdead_beef).await.unwrap();
    assert_eq!(stream.read_u32().await.unwrap(), 0xdead_beef);
}

#[tokio::test]
async fn r26_traffic_chains_through_the_hosts_proxy_and_its_password_stays_out() {
    let variables = &[("ALL_PROXY", "http://me:p%40ss@192.0.2.1:3128"), ("no_proxy", "near.test")];
    let fixture = Setup { allow: &["far.test", "near.test"], variables, ..Setup::default() }.start();
    let login = "Basic bWU6cEBzcw==";
    assert!(fixture.ask("model.test", "POST /v1/messages", "", "{}").await.starts_with("HTTP/1.1 200"));
    assert!(fixture.ask("drop.test", "GET /", "", "").await.starts_with("HTTP/1.1 403"));
    assert!(fixture.ask("near.test", "GET /", "", "").await.starts_with("HTTP/1.1 200"));
    let plain = exchange(fixture.open("far.test", 80).await, &request("far.test", "GET /", "", b"")).await;
    assert!(plain.contains("proxy-authorization: Basic ************\n"), "{plain}");

    let proxy = "192.0.2.1:3128";
    assert_eq!(fixture.dialled(), [proxy, &format!("{PUBLIC}:443"), proxy]);
    let requests = fixture.requests();
    assert!(requests[0].starts_with("CONNECT model.test:443") && requests[0].contains(login), "{requests:?}");
    assert!(requests[1].contains(KEY) && !requests[1].contains(login) && requests[3].contains(login));

    let socks = |name: &str| (name == "ALL_PROXY").then(|| "socks5://proxy.test".into());
    assert_eq!(Proxies::from_variables(socks).unwrap_err(), "ALL_PROXY");
}

#[tokio::test]
async fn a_handshake_with_the_guest_takes_the_clients_first_key() {
    use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};

    let fixture = Setup { allow: &["a.test"], ..Setup::default() }.start();
    for groups in [vec![X25519, SECP256R1, SECP384R1], vec![SECP256R1, SECP384R1], vec![SECP384R1]] {
        let first = groups[0].name();
        let crypto = rustls::crypto::CryptoProvider { kx_groups: groups, ..Arc::unwrap_or_clone(crate::crypto()) };
        let client = tls_client(Arc::new(crypto), &fixture.gateway.authority, "http/1.1");
        let stream = client.connect("a.test".try_into().unwrap(), fixture.open("a.test", 443).await).await.unwrap();
        let (_, session) = stream.get_ref();
        assert_eq!(session.negotiated_key_exchange_group().unwrap().name(), first);
        assert_eq!(session.handshake_kind(), Some(rustls::HandshakeKind::Full));
        assert!(exchange(stream, &request("a.test", "GET /", "", b"")).await.starts_with("HTTP/1.1 200"));
    }
}
