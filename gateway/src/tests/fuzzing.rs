//! Any bytes from a guest, in place of a TLS hello or of requests.

use super::*;

/// Sends `bytes` to a host that has only downloads, and to one that has a credential.
fn check(bytes: &[u8], port: u16, inside_tls: bool) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let fixture = Setup::default().start();
        let host = if bytes.windows(5).any(|window| window == b"model") { "model.test" } else { "registry.test" };
        let stream: Box<dyn Stream> = match inside_tls {
            true => Box::new(
                fixture.open_tls(host, host, if bytes.starts_with(b"PRI") { "h2" } else { "http/1.1" }).await.unwrap(),
            ),
            false => Box::new(fixture.open(host, port).await),
        };
        let reply = tokio::time::timeout(std::time::Duration::from_secs(5), exchange(stream, bytes)).await;
        assert!(!reply.unwrap_or_default().contains(KEY) || String::from_utf8_lossy(bytes).contains(KEY));
        assert!(fixture.records.lock().unwrap().resolved.iter().all(|name| name == host));
        for request in fixture.requests() {
            let line: Vec<_> = request.split([' ', '?', '\n']).skip(1).take(2).collect();
            let is_download =
                matches!(line[0], "GET" | "HEAD") && request.ends_with("\n\n") && !request.contains("\nauthorization:");
            assert!(if host == "model.test" { line == ["POST", "/v1/messages"] } else { is_download }, "{request}");
        }
    });
}

#[test]
fn fuzz_tls_hello() {
    let builder = rustls::ClientConfig::builder_with_provider(crate::crypto()).with_safe_default_protocol_versions();
    let config = builder.unwrap().with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
    let mut hello = Vec::new();
    let client = rustls::ClientConnection::new(Arc::new(config), "registry.test".try_into().unwrap());
    client.unwrap().write_tls(&mut hello).unwrap();
    vmrun_fuzz::bytes("tls_hello", &[&hello], |bytes| check(bytes, 443, false));
}

#[test]
fn fuzz_http() {
    let message =
        br#"{"model":"a","max_tokens":1,"tools":[{"type":"custom"}],"messages":[{"content":[{"type":"text"}]}]}"#;
    let seeds = [
        request("registry.test", "GET /a/%2e/b?c", "authorization: Bearer a\r\nupgrade: websocket\r\n", b""),
        request("registry.test", "POST http://registry.test/a", "transfer-encoding: chunked\r\n", b"1\r\na\r\n0\r\n\r\n"),
        request("model.test", "POST /v1/messages?beta", "x-api-key: a\r\ncontent-encoding: identity\r\n", message),
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x12\x01\x05\0\0\0\x01\x82\x87\x84\x41\x0dregistry.test".into(),
    ];
    vmrun_fuzz::bytes("http", &seeds.each_ref().map(|seed| &seed[..]), |bytes| {
        check(bytes, 80, false);
        check(bytes, 443, true);
    });
}
