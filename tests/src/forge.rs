//! Git's own HTTP server behind a mock, for the repositories in one folder. It wants a password for everything.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::mock::Mock;

pub const PASSWORD: &str = "canary-of-the-forge";
/// `me` and the password, as a header has them.
const LOGIN: &str = "Basic bWU6Y2FuYXJ5LW9mLXRoZS1mb3JnZQ==";

pub fn start(host: &str, folder: PathBuf, is_private: bool) -> Mock {
    Mock::start(host, move |request, reply| {
        if is_private && request.header("authorization") != Some(LOGIN) {
            return write!(reply, "HTTP/1.1 401 Unauthorized\r\nwww-authenticate: Basic\r\nconnection: close\r\n\r\n");
        }
        let (method, target) = request.line.split_once(' ').unwrap();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let mut server = Command::new("git");
        server.arg("http-backend").env_clear().env("PATH", "/usr/bin:/bin").env("GIT_PROJECT_ROOT", &folder);
        server.envs([("GIT_HTTP_EXPORT_ALL", ""), ("REMOTE_USER", "me"), ("REQUEST_METHOD", method)]);
        server.envs([("PATH_INFO", path), ("QUERY_STRING", query)]);
        for (header, variable) in [
            ("content-type", "CONTENT_TYPE"),
            ("content-encoding", "HTTP_CONTENT_ENCODING"),
            ("git-protocol", "GIT_PROTOCOL"),
        ] {
            server.envs(request.header(header).map(|value| (variable, value)));
        }
        let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        server.stdin.take().unwrap().write_all(&request.body)?;
        let output = server.wait_with_output()?.stdout;
        let status = if output.starts_with(b"Status: ") { "404 Not Found" } else { "200 OK" };
        write!(reply, "HTTP/1.1 {status}\r\nconnection: close\r\n")?;
        reply.write_all(&output)
    })
}
