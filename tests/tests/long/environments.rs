//! Toolchains, Docker and a kernel of one's own. Each installs Debian's packages, and the rest is mocks.

use vmrun_tests::mock::{Mock, head};
use vmrun_tests::registry::IMAGE_TOOLS;
use vmrun_tests::user::User;

#[test]
fn an_ordinary_rust_project_is_tested_with_no_config_and_nvmrc_is_honoured() {
    let mut user = User::with_repository();
    user.shell(
        r#"printf '[package]\nname = "a"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\nitoa = "=1.0.11"\n' > Cargo.toml
        mkdir src; echo '#[test] fn t() { assert_eq!(itoa::Buffer::new().format(7), "7") }' > src/lib.rs
        echo 'lts/*' > .nvmrc; git add .; git commit -qm rust
        mkdir -p ~/dist/v22.1.0 ~/node/bin; cd ~/dist; printf '#!/bin/sh\necho v22.1.0' > ~/node/bin/node; chmod +x ~/node/bin/node
        echo '[{"version": "v23.0.0", "lts": false}, {"version": "v22.1.0", "lts": "Jod"}]' > index.json
        cd v22.1.0; tar -C ~ -czf node-v22.1.0-linux-x64.tar.gz node; sha256sum *.gz > SHASUMS256.txt"#,
    );
    let home = user.home.path().to_owned();
    let files = |host| {
        let home = home.clone();
        Mock::start(host, move |request, reply| match std::fs::read(home.join(&request.line[5..])) {
            Ok(bytes) => reply.write_all(&[head("application/octet-stream").as_bytes(), &bytes].concat()),
            Err(_) => write!(reply, "HTTP/1.1 404 Not Found\r\nconnection: close\r\n\r\n"),
        })
    };
    let mocks = ["nodejs.org", "static.rust-lang.org"].map(|host| (host, files(host)));
    mocks.iter().for_each(|(host, mock)| user.route(host, mock));
    user.trust_system_roots_too();
    let ran = user.inside(&[], "cargo test 2>&1 | grep 'test result'; node --version");
    assert!(ran.ok().starts_with("test result: ok. 1 passed") && ran.stdout.ends_with("v22.1.0"), "{ran:#?}");
    ran.says(0, "Rust stable could not be downloaded, so this is Debian's");
}

#[test]
fn r18_containers_build_reach_each_other_and_obey_the_policy() {
    let mut user = User::with_repository();
    let (allowed, refused) = (Mock::saying("allowed.test", "answered\n"), Mock::saying("refused.test", "leaked"));
    user.route("allowed.test", &allowed);
    user.route("refused.test", &refused);
    user.trust_system_roots_too();
    user.shell(&format!(
        r#"{IMAGE_TOOLS}
        busybox_layer; layer 0 'mkdir -p etc/ssl/certs; sed /END/q /etc/ssl/certs/ca-certificates.crt > etc/ssl/certs/ca-certificates.crt' /usr/bin/curl
        finish {{}}; docker_archive base.tar.gz base:latest; oci_archive ~/base.tar
        printf 'FROM base\nRUN curl -fsS https://allowed.test/ > /built\n' > Dockerfile
        echo '{{services: {{server: {{image: base, command: httpd -f -h /www, volumes: [".:/www"], ports: ["8080:80"]}}}}}}' > compose.yaml
        git add .; git commit -qm docker"#
    ));
    let script = r#"pgrep -c dockerd || true; docker load -qi base.tar.gz >&2; docker build -qt app . >&2
        docker run --rm app sh -c 'cat /built; curl -fsS https://allowed.test/; curl -sf https://refused.test/ || echo refused'
        authority=$(sed -n 2p /usr/local/share/ca-certificates/vmrun.crt)
        docker save app | grep -acF -e "$authority" -e .vmrun || true
        docker compose up -d >&2; docker compose run -T --rm server curl -fsS --retry 9 --retry-all-errors server/notes.txt </dev/null
        curl -fsS localhost:8080/notes.txt; docker compose exec -T server curl -fsS https://allowed.test/ </dev/null"#;
    let expected = "0\nanswered\nanswered\nrefused\n0\nfirst\nfirst\nanswered";
    assert_eq!(user.inside(&["--allow", "allowed.test"], script).ok(), expected);
    assert_eq!(
        user.inside(
            &["--allow", "allowed.test", "--image", "../base.tar"],
            script.trim_start_matches("pgrep -c dockerd || true;")
        )
        .ok(),
        expected[2..]
    );
    assert_eq!(refused.connections(), 0);

    user.write("my project/Own.Dockerfile", "FROM scratch\nCOPY tree /\nENV MINE=yes\nRUN echo made > /made\n");
    user.shell("mkdir -p tree/bin; cp /bin/busybox tree/bin/sh; echo 1 > tree/version");
    let build = || user.inside(&["--image", "Own.Dockerfile", "--docker=false"], "echo $MINE $(cat /made /version)");
    assert_eq!(build().ok(), "yes made 1");
    assert!(!build().stderr.contains("Building the Dockerfile"));
    user.shell("echo 2 > tree/version");
    assert_eq!(build().ok(), "yes made 2");
}

/// `scripts/test` builds it with `kernels/build.sh`.
#[test]
fn the_small_kernel_boots() {
    let kernel = std::path::Path::new(&vmrun_tests::user::setting("VMRUN_TEST_PROGRAM")).with_file_name("small-kernel");
    let script = "uname -r; echo x > made; curl -s http://a.test/ | cut -c-13";
    let said = User::with_repository().inside(&["--kernel", kernel.to_str().unwrap(), "--share"], script).ok();
    assert!(!said.contains("cloud") && said.ends_with("vmrun refused"), "{said}");
}
