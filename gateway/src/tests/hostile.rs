//! Streams that are malformed, endless or stalled.

use std::assert_matches;
use std::time::Duration;

use super::*;

#[tokio::test]
async fn n7_a_request_whose_end_is_in_doubt_carries_no_second_one() {
    let fixture = Setup { allow: &["POST a.test/open"], ..Setup::default() }.start();
    let hidden = "POST /closed HTTP/1.1\r\nhost: a.test\r\n\r\n";
    let send = async |framing: &str, body: &str| {
        let text = format!("POST /open HTTP/1.1\r\nhost: a.test\r\nconnection: close\r\n{framing}\r\n\r\n{body}");
        exchange(fixture.open("a.test", 80).await, text.as_bytes()).await
    };
    for framing in ["content-length: 0\r\ncontent-length: 39", "content-length: +0", "transfer-encoding: chunked, x"] {
        assert!(send(framing, hidden).await.starts_with("HTTP/1.1 400"), "{framing}");
    }
    fixture.assert_no_egress();

    // The chunks decide, and the server is not told of the other length.
    let reply = send("content-length: 44\r\ntransfer-encoding: chunked", &format!("0\r\n\r\n{hidden}")).await;
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    assert_matches!(&fixture.requests()[..], [seen] if !seen.contains("44") && !seen.contains("closed"));
}

#[tokio::test(start_paused = true)]
async fn n9_stalled_handshakes_and_endless_headers_give_their_places_back() {
    let fixture = Setup::default().start();
    let places = fixture.gateway.streams.available_permits();
    let mut stalled = fixture.open("registry.test", 443).await;
    stalled.write_all(&[22, 3, 1, 1, 0]).await.unwrap();

    let mut endless = fixture.open("registry.test", 80).await;
    endless.write_all(b"GET / HTTP/1.1\r\nx: ").await.unwrap();
    assert!(endless.write_all(&vec![b'x'; 1 << 20]).await.is_err());

    assert_eq!(fixture.gateway.streams.available_permits(), places - 1);
    tokio::time::sleep(Duration::from_secs(61)).await;
    assert_eq!(fixture.gateway.streams.available_permits(), places);
    fixture.assert_no_egress();
    assert!(fixture.ask("registry.test", "GET /", "", "").await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn h4_a_guests_stream_takes_a_destination_and_no_policy() {
    let fixture = Setup::default().start();
    let (guest, stream) = tokio::io::duplex(1 << 16);
    tokio::spawn(fixture.gateway.clone().serve(stream));
    let open = Policy { preset: Preset::Open, ..Policy::default() };
    assert_eq!(exchange(guest, &frame::encode(&open).unwrap()).await, "");
    assert!(fixture.ask("a.test", "GET /", "", "").await.starts_with("HTTP/1.1 403"));
    assert!(fixture.ask("registry.test", "GET /", "", "").await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn a_protocol_that_only_begins_like_http_is_logged_as_refused() {
    let fixture = Setup::default().start();
    exchange(fixture.open("cache.test", 6379).await, b"FLUSHALL\r\n").await;
    assert_matches!(&fixture.events()[..], [Event { port: 6379, outcome: Outcome::Refused(_), .. }]);
    fixture.assert_no_egress();
}

#[tokio::test(start_paused = true)]
async fn n9_a_long_destination_and_a_stream_past_the_limit_are_closed_at_once() {
    let fixture = Setup::default().start();
    let time_for = async |length: u32| {
        let ((mut guest, stream), started) = (tokio::io::duplex(64), tokio::time::Instant::now());
        guest.write_all(&length.to_le_bytes()).await.unwrap();
        fixture.gateway.clone().serve(stream).await;
        started.elapsed().as_secs()
    };
    assert_eq!([time_for(300).await, time_for(301).await], [60, 0]);
    let _all = fixture.gateway.streams.try_acquire_many(crate::MAX_STREAMS.try_into().unwrap()).unwrap();
    assert_eq!(time_for(300).await, 0);
}

#[tokio::test]
async fn n8_a_download_has_short_headers_and_a_fetch_a_small_body() {
    let fixture = Setup::default().start();
    let with_agent = async |length| {
        fixture.ask("registry.test", "GET /", &format!("user-agent: {}\r\n", "x".repeat(length)), "").await
    };
    assert!(with_agent(200).await.starts_with("HTTP/1.1 200") && with_agent(2048).await.contains("too long"));
    let kind = "content-type: application/x-git-upload-pack-request\r\n";
    let fetch = async |bytes| fixture.ask("gitlab.com", "POST /a/b.git/git-upload-pack", kind, vec![b'0'; bytes]).await;
    assert!(fetch(1000).await.starts_with("HTTP/1.1 200") && !fetch(17 << 20).await.starts_with("HTTP/1.1 200"));
    assert!(fixture.requests().iter().all(|seen| seen.len() < 17 << 20));
}
