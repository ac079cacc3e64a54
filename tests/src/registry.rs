//! Debian's `docker-registry` on loopback, as `registry.test`. It wants a password for everything.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use crate::user::User;

/// Goes before a script that makes an image.
pub const IMAGE_TOOLS: &str = include_str!("image.sh");
pub const PASSWORD: &str = "canary-of-the-registry";
const PASSWORD_HASH: &str = "$2y$05$abcdefghijklmnopqrstuuTQLdDQ2arfM5hmv74DJrVlfO6Ojq7Qm";
/// What `docker login` would leave in `~/.docker/config.json`.
pub const DOCKER_CONFIG: &str = r#"{"auths": {"registry.test": {"auth": "bWU6Y2FuYXJ5LW9mLXRoZS1yZWdpc3RyeQ=="}}}"#;

pub struct Registry {
    pub port: u16,
    process: Child,
}

impl Registry {
    /// Also makes its name lead there for `user`.
    pub fn start(user: &mut User) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (certificate, key) = crate::mock::certify("registry.test");
        user.write("registry/tls.pem", &(certificate.pem() + &key.serialize_pem()));
        user.write("registry/users", &format!("me:{PASSWORD_HASH}\n"));
        let config = user.write(
            "registry/config.yml",
            &format!(
                "version: 0.1\nstorage: {{filesystem: {{rootdirectory: store}}}}\nauth: {{htpasswd: {{realm: test, path: users}}}}\n\
                 http: {{addr: '127.0.0.1:{port}', tls: {{certificate: tls.pem, key: tls.pem}}}}\n"
            ),
        );
        let mut command = user.command("docker-registry");
        command.arg("serve").arg(&config).current_dir(config.parent().unwrap());
        let registry = Self { port, process: command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap() };
        crate::eventually("the registry", || TcpStream::connect(("127.0.0.1", port)).ok());
        user.route_to_port("registry.test", port);
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
