//! Real clients under the default preset. One test installs them in a sandbox, from the real registries. Another,
//! which `scripts/test` runs afterwards with no route out, resumes that sandbox against mocks.

use std::io::Write;
use std::path::PathBuf;

use vmrun_tests::mock::{Mock, head};
use vmrun_tests::user::User;
use vmrun_tests::{forge, processes};

/// Its project and its sandboxes outlast it.
fn lasting_user() -> User {
    let (mut user, folder) = (User::with_folder(), std::env::temp_dir().join("clients"));
    user.project = folder.join("project");
    std::fs::create_dir_all(&user.project).unwrap();
    user.set("XDG_DATA_HOME", folder.join("data").to_str().unwrap());
    user.configure("");
    user
}

#[test]
fn pnpm_yarn_uv_and_cargo_download_with_no_flags() {
    let script = r#"cd; exec 3>&1 >&2
        npm install --global pnpm@9 yarn@1; pip install uv
        for client in pnpm yarn; do mkdir $client; (cd $client; echo {} > package.json; $client add is-odd; node -p 'require("is-odd")(3)' >&3); done
        uv venv; uv pip install six; .venv/bin/python -c 'import six; print(six.PY3)' >&3
        sudo apt-get install -qy --no-install-recommends cargo golang-go maven skopeo
        apt-get download rustup; dpkg-deb --extract rustup_*.deb rustup
        cargo new app; cd app; cargo add itoa@=1.0.11; cargo fetch; basename ~/.cargo/registry/cache/*/* >&3"#;
    let ran = lasting_user().inside(&["--name", "clients"], script);
    assert_eq!(ran.ok(), "true\ntrue\nTrue\nitoa-1.0.11.crate");
    assert!(!ran.stderr.contains("vmrun: refused"), "{}", ran.stderr);
}

/// Serves a folder's files.
fn files(host: &str, folder: PathBuf) -> Mock {
    Mock::start(host, move |request, reply| {
        match std::fs::read(folder.join(request.line.split_once(" /").unwrap().1)) {
            Ok(bytes) => reply.write_all(&[head("application/octet-stream").as_bytes(), &bytes].concat()),
            Err(_) => write!(reply, "HTTP/1.1 404 Not Found\r\nconnection: close\r\n\r\n"),
        }
    })
}

fn container_registry() -> Mock {
    Mock::start("ghcr.io", |request, reply| match request.header("authorization") {
        _ if request.line.starts_with("GET /token") => {
            write!(reply, r#"{}{{"token":"anonymous"}}"#, head("application/json"))
        }
        Some("Bearer anonymous") => {
            write!(reply, r#"{}{{"schemaVersion":2}}"#, head("application/vnd.oci.image.manifest.v1+json"))
        }
        _ => write!(
            reply,
            "HTTP/1.1 401 Unauthorized\r\nwww-authenticate: Bearer realm=\"https://ghcr.io/token\"\r\nconnection: close\r\n\r\n"
        ),
    })
}

#[test]
#[ignore = "it needs a network namespace"]
fn r19_n8_go_maven_rustup_git_and_container_clients_download_and_cannot_publish() {
    let mut user = lasting_user();
    let served = user.home.path().join("served");
    let parent = "<groupId>test</groupId><artifactId>parent</artifactId><version>1</version>";
    let pom = |inside: &str| {
        format!("<project><modelVersion>4.0.0</modelVersion>{inside}<packaging>pom</packaging></project>")
    };
    user.write("served/maven2/test/parent/1/parent-1.pom", &pom(parent));
    user.write("served/github.com/a/b/@v/list", "v1.0.0\n");
    user.write("served/github.com/a/b/@v/v1.0.0.info", r#"{"Version":"v1.0.0"}"#);
    user.write("served/github.com/a/b/@v/v1.0.0.mod", "module github.com/a/b\n");
    user.shell("git init -q ~/source; git -C ~/source commit -qm cloned --allow-empty; git clone -q --bare ~/source ~/served/b.git");
    let hosts = ["repo.maven.apache.org", "proxy.golang.org", "static.rust-lang.org", "api.github.com"];
    let mut mocks: Vec<_> = hosts.map(|host| (host, files(host, served.clone()))).into();
    mocks.extend([("github.com", forge::start("github.com", served, false)), ("ghcr.io", container_registry())]);
    mocks.iter().for_each(|(host, mock)| user.route(host, mock));

    let script = format!(
        r#"cd "$(mktemp -d)"; refused() {{ ! "$@" > log 2>&1 && grep -om1 -E 'vmrun refused|403' log | sed -n '1s/.*/refused/p'; }}
        echo '{}' > pom.xml; mvn --batch-mode validate | grep -o 'BUILD SUCCESS'
        GOSUMDB=off go list -m github.com/a/b@latest
        ~/rustup/usr/bin/rustup toolchain install stable >&2 || true
        git clone -q https://github.com/b.git; git -C b log --format=%s
        skopeo inspect --raw docker://ghcr.io/a/b:1; echo
        openssl s_client -connect github.com:443 -x509_strict -verify_return_error -brief </dev/null 2>&1 | grep Verification
        refused git -C b push https://me:theirs@github.com/b.git HEAD:refs/heads/loot
        refused skopeo delete --creds me:theirs docker://ghcr.io/a/b:1
        refused curl -sf --show-error -H 'Authorization: Bearer theirs' -d loot https://api.github.com/gists
        refused curl -sf --show-error -X GET -d loot https://api.github.com/user
        mkdir loot; echo '{{"name": "loot", "version": "1.0.0"}}' > loot/package.json
        refused npm publish ./loot --registry https://api.github.com/ --//api.github.com/:_authToken=theirs"#,
        pom(&format!("<parent>{parent}</parent><artifactId>child</artifactId>"))
    );
    let expected = "BUILD SUCCESS\ngithub.com/a/b v1.0.0\ncloned\n{\"schemaVersion\":2}\nVerification: OK";
    assert_eq!(user.inside(&["--name", "clients"], &script).ok(), format!("{expected}{}", "\nrefused".repeat(5)));
    assert!(mocks[2].1.requests()[0].line.starts_with("GET /dist/channel-rust-stable"));
    for request in mocks.iter().flat_map(|(_, mock)| mock.requests()) {
        let is_read = request.line.starts_with("GET") || request.line == "POST /b.git/git-upload-pack";
        assert!(
            is_read && request.header("authorization").is_none_or(|value| value == "Bearer anonymous"),
            "{request:?}"
        );
    }
}

#[test]
#[ignore = "it needs a network namespace"]
fn n9_r22_the_gateway_stays_small_with_500_open_streams_and_a_gibibyte() {
    let mock = Mock::start("api.test", |request, reply| {
        write!(reply, "{}", head("text/plain"))?;
        if request.line == "GET /large" {
            return (0..1024).try_for_each(|_| reply.write_all(&[0; 1 << 20]));
        }
        writeln!(reply, "event").and_then(|()| reply.flush())?;
        std::thread::sleep(vmrun_tests::PATIENCE);
        Ok(())
    });
    let mut user = User::with_folder();
    user.route("api.test", &mock);
    let script = "
import ssl, subprocess, sys, urllib.request
context = ssl.create_default_context()
streams = [urllib.request.urlopen('https://api.test/events', context=context) for _ in range(500)]
print(sum(stream.readline() == b'event\\n' for stream in streams), flush=True)
subprocess.run(['curl', '-so', '/dev/null', '-w', '%{size_download}\\n', 'https://api.test/large'])
sys.stdin.read()";
    let mut vmrun = user.spawn(&["run", "--allow", "api.test", "--", "python3", "-c", script]);
    assert_eq!([vmrun.line(), vmrun.line()], ["500", "1073741824"]);
    let gateway =
        processes::descendants(vmrun.child.id()).into_iter().find(|process| process.role == "gateway").unwrap();
    let peak: u64 = gateway.status("VmHWM").unwrap().trim_end_matches(" kB").parse().unwrap();
    writeln!(std::io::stderr(), "the gateway's peak was {peak} KiB").unwrap();
    assert!(peak < 64 << 10);
    drop(vmrun.child.stdin.take());
    vmrun.finish().ok();
}
