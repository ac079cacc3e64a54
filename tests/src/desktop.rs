//! A private D-Bus, on which this process plays the desktop's notification service and logind.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, PipeReader};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use futures_util::StreamExt;
use zbus::{MessageStream, OwnedVariant};

use crate::user::User;

const NOTIFICATIONS: &str = "org.freedesktop.Notifications";
/// It starts no service by itself, so nothing but what a test runs is ever on it.
const CONFIG: &str = "<busconfig><listen>unix:tmpdir=/tmp</listen><policy context='default'>\
                      <allow send_destination='*'/><allow receive_sender='*'/><allow own='*'/></policy></busconfig>";

pub struct Desktop {
    processes: Vec<Child>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
struct Seen {
    notifications: Vec<String>,
    /// Each ends when its holder lets go.
    sleep_locks: Vec<PipeReader>,
}

impl Desktop {
    /// The button `Allow` is pressed on each notification that mentions `welcome`.
    pub fn start(user: &mut User, welcome: &'static str) -> Self {
        let mut bus = user.command("dbus-daemon");
        bus.args(["--nofork", "--print-address", "--config-file"]).arg(user.write("bus.conf", CONFIG));
        let mut bus = bus.stdout(Stdio::piped()).spawn().unwrap();
        let address = BufReader::new(bus.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        ["DBUS_SESSION_BUS_ADDRESS", "DBUS_SYSTEM_BUS_ADDRESS"].iter().for_each(|name| user.set(name, &address));
        let desktop = Self { processes: vec![bus], seen: Arc::default() };
        let (seen, (ready, is_ready)) = (desktop.seen.clone(), std::sync::mpsc::channel());
        thread::spawn(move || zbus::block_on(serve(&address, welcome, &seen, move || ready.send(()).unwrap())).is_ok());
        is_ready.recv().unwrap();
        desktop
    }

    /// GNOME's own, unlocked.
    pub fn start_keyring(&mut self, user: &User) {
        let mut keyring: Command = user.command("gnome-keyring-daemon");
        keyring.args(["--foreground", "--unlock", "--components=secrets"]).env("XDG_RUNTIME_DIR", user.home.path());
        keyring.stdin(std::fs::File::open(user.write("password", "made-up")).unwrap());
        self.processes.push(keyring.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    }

    /// Each as its summary and its body.
    pub fn notifications(&self) -> Vec<String> {
        self.seen.lock().unwrap().notifications.clone()
    }

    pub fn is_kept_awake(&self) -> bool {
        self.seen.lock().unwrap().sleep_locks.iter().any(|lock| {
            let mut watched = [rustix::event::PollFd::new(lock, rustix::event::PollFlags::IN)];
            rustix::event::poll(&mut watched, Some(&Default::default())) == Ok(0)
        })
    }
}

async fn serve(address: &str, welcome: &str, seen: &Mutex<Seen>, ready: impl FnOnce()) -> zbus::Result<()> {
    type Notification = (String, u32, String, String, String, Vec<String>, HashMap<String, OwnedVariant>, i32);
    let bus = zbus::connection::Builder::address(address).build().await?;
    let mut messages = MessageStream::from(&bus);
    let daemon = "org.freedesktop.DBus";
    for name in [NOTIFICATIONS, "org.freedesktop.login1"] {
        bus.call_method(Some(daemon), "/org/freedesktop/DBus", Some(daemon), "RequestName", &(name, 0u32)).await?;
    }
    ready();
    while let Some(Ok(message)) = messages.next().await {
        let call = message.header();
        match call.member().map(|name| name.as_str()) {
            Some("Notify") => {
                let (_, _, _, summary, body, actions, ..): Notification = message.body().deserialize()?;
                seen.lock().unwrap().notifications.push(format!("{summary} {body}"));
                bus.reply(&call, &7u32).await?;
                if body.contains(welcome) && !actions.is_empty() {
                    let path = "/org/freedesktop/Notifications";
                    bus.emit_signal(None::<&str>, path, NOTIFICATIONS, "ActionInvoked", &(7u32, &actions[0])).await?;
                }
            }
            Some("Inhibit") => {
                let (lock, held) = std::io::pipe()?;
                seen.lock().unwrap().sleep_locks.push(lock);
                bus.reply(&call, &zbus::OwnedFd::from(OwnedFd::from(held))).await?;
            }
            _ => {}
        }
    }
    Ok(())
}

impl Drop for Desktop {
    fn drop(&mut self) {
        self.processes.iter_mut().rev().for_each(|process| drop((process.kill(), process.wait())));
    }
}
