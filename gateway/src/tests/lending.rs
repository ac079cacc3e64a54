//! Credentials for other things than the model.

use super::*;

fn loan(route: &str, downloads_only: bool) -> Loan {
    Loan {
        name: "TOKEN".into(),
        routes: vec![route.parse().unwrap()],
        except: vec!["api.test/npm/-/*".parse().unwrap()],
        header: "authorization".into(),
        prefix: "Bearer ".into(),
        secret: Secret::new(KEY).unwrap(),
        decoded: None,
        downloads_only,
        without_tls: false,
    }
}

#[tokio::test]
async fn r17_c1_a_host_with_a_credential_sees_only_ours_and_any_other_sees_the_guests() {
    let fixture = Setup { allow: &["other.test"], loans: vec![loan("api.test", false)], ..Setup::default() }.start();
    let (line, theirs) = ("POST /x?a=1&Access%5ftoken=theirs", "Authorization: Bearer theirs\r\nx-api-key: theirs\r\n");
    let reply = fixture.ask("api.test", line, theirs, "placeholder-outside-vmrun").await;
    fixture.ask("other.test", line, theirs, "").await;
    let [lent, own] = &fixture.requests()[..] else { panic!("{reply}") };
    assert!(lent.starts_with("HTTP/1.1 POST /x?a=1\n") && lent.ends_with("\n\nplaceholder-outside-vmrun"), "{lent}");
    assert_eq!((lent.matches(KEY).count(), lent.contains("theirs"), reply.contains(KEY)), (1, false, false));
    assert_eq!((own.matches("theirs").count(), own.contains(KEY)), (3, false));

    let events = fixture.events();
    assert_eq!(events.iter().map(|event| event.dropped_credential).collect::<Vec<_>>(), [true, false]);
    assert_eq!((events[0].sent, events[0].received, events[0].status), (25, lent.len() as u64, Some(200)));
    assert!(!format!("{events:?}").contains("theirs"));
}

#[tokio::test]
async fn c4_c6_a_secret_goes_neither_with_trace_nor_over_plain_http() {
    let fixture = Setup { loans: vec![loan("api.test", false)], ..Setup::default() }.start();
    assert!(fixture.ask("api.test", "TRACE /", "", "").await.starts_with("HTTP/1.1 403"));
    let plain = exchange(fixture.open("api.test", 80).await, &request("api.test", "GET /", "", b"")).await;
    assert!(plain.contains("only over HTTPS"), "{plain}");
    fixture.assert_no_egress();
    fixture.ask("api.test", "GET /", "", "").await;
    assert!(fixture.requests()[0].contains(KEY));
}

#[tokio::test]
async fn a_registrys_token_serves_only_package_reads_under_its_path() {
    let fixture = Setup { loans: vec![loan("GET,HEAD api.test/npm/*", true)], ..Setup::default() }.start();
    for line in ["PUT /npm/a", "GET /admin", "GET /npm/../admin", "GET /npm/-/whoami", "GET /npm/%2D/npm/v1/tokens"] {
        assert!(fixture.ask("api.test", line, "", "").await.starts_with("HTTP/1.1 403"), "{line}");
    }
    fixture.assert_no_egress();
    for line in ["GET /npm/@scope%2fname", "GET /npm/a/-/a-1.0.0.tgz"] {
        fixture.ask("api.test", line, "", "").await;
    }
    assert_eq!(fixture.requests().iter().filter(|seen| seen.contains(KEY)).count(), 2);
}

#[tokio::test]
async fn n8_a_container_registry_gets_only_the_tokens_that_it_gave_to_nobody() {
    let fixture = Setup::default().start();
    let pull = async |token: &str| {
        let headers = format!("authorization: Bearer {token}\r\n");
        fixture.ask("ghcr.io", "GET /v2/a/b/manifests/1", &headers, "").await.contains("authorization")
    };
    assert!(!pull("issued").await);
    let reply = fixture.ask("ghcr.io", "GET /token?scope=x", "authorization: Basic theirs\r\n", "").await;
    assert!(reply.ends_with(r#"{"token":"issued"}"#) && !fixture.requests()[1].contains("theirs"), "{reply}");
    assert!(pull("issued").await && !pull("theirs").await);
    let push = fixture.ask("ghcr.io", "POST /v2/a/b/blobs/uploads/", "authorization: Bearer issued\r\n", "").await;
    assert!(push.starts_with("HTTP/1.1 403"));
}
