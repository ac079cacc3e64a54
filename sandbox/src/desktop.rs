//! Reaches the user outside the guest's screen, and keeps their machine awake. All of it is a courtesy: a host
//! without a desktop runs sandboxes just the same.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use zbus::Variant;
use zbus::connection::Builder;
use zbus::{Connection, Proxy};

use crate::state::Name;

pub const VARIABLES: [&str; 3] = ["DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "DBUS_SYSTEM_BUS_ADDRESS"];
const PATIENCE: Duration = Duration::from_secs(10);
const NOTIFICATIONS: &str = "org.freedesktop.Notifications";

/// With neither variable, the library would guess at the bus of another login.
pub fn has_session() -> bool {
    VARIABLES[..2].iter().any(|name| std::env::var_os(name).is_some())
}

#[derive(Clone)]
pub struct Notifier {
    pub name: Name,
    /// The user's own, in place of the desktop.
    pub command: Option<String>,
}

/// A notification on its way.
pub struct Sending(Receiver<()>);

impl Sending {
    pub fn wait(self) {
        let _ = self.0.recv_timeout(PATIENCE);
    }
}

impl Notifier {
    /// `event` is one word, for scripts.
    pub fn tell(&self, event: &'static str, message: String) -> Sending {
        self.ask(event, message, &[], |_| ())
    }

    /// `choices` are the labels of buttons. `chosen` gets the one that was pressed, if any is.
    pub fn ask(
        &self,
        event: &'static str,
        message: String,
        choices: &'static [&'static str],
        chosen: impl FnOnce(&str) + Send + 'static,
    ) -> Sending {
        let (notifier, (done, sending)) = (self.clone(), mpsc::channel());
        let _ = thread::Builder::new().spawn(move || {
            let _done = done;
            match &notifier.command {
                Some(command) => drop(notifier.run(command, event, &message)),
                None if has_session() => {
                    zbus::block_on(notifier.show(&message, choices)).ok().flatten().as_deref().map(chosen);
                }
                None => {}
            }
        });
        Sending(sending)
    }

    /// The text is in variables, so that it never becomes part of a command.
    fn run(&self, command: &str, event: &str, message: &str) -> std::io::Result<std::process::ExitStatus> {
        let variables = [("VMRUN_NAME", &*self.name.to_string()), ("VMRUN_EVENT", event), ("VMRUN_MESSAGE", message)];
        Command::new("/bin/sh").args(["-c", command]).envs(variables).stdin(Stdio::null()).status()
    }

    async fn show(&self, message: &str, choices: &[&str]) -> Result<Option<String>> {
        let bus = connect(Builder::session()).await?;
        let desktop = Proxy::new(&bus, NOTIFICATIONS, "/org/freedesktop/Notifications", NOTIFICATIONS).await?;
        let mut signals = desktop.receive_all_signals().await?;
        // Desktops read the body as markup.
        let body = message.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let actions: Vec<_> = choices.iter().flat_map(|choice| [choice, choice]).collect();
        let hints = HashMap::<&str, Variant<'_>>::new();
        let notification = ("vmrun", 0u32, "", format!("vmrun: {}", self.name), body, actions, hints, -1i32);
        let id: u32 = desktop.call("Notify", &notification).await?;
        while !choices.is_empty()
            && let Some(signal) = signals.next().await
        {
            match signal.header().member().map(|name| name.as_str()) {
                Some("ActionInvoked")
                    if let Ok((about, choice)) = signal.body().deserialize::<(u32, String)>()
                        && about == id =>
                {
                    return Ok(Some(choice));
                }
                Some("NotificationClosed")
                    if signal.body().deserialize::<(u32, u32)>().is_ok_and(|(about, _)| about == id) =>
                {
                    break;
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

async fn connect(builder: Builder<'_>) -> zbus::Result<Connection> {
    builder.method_timeout(PATIENCE).build().await
}

/// The host does not sleep for being idle while the descriptor is open. Closing the lid still works.
pub fn stay_awake(name: &Name) -> Result<OwnedFd> {
    zbus::block_on(async {
        let (bus, service) = (connect(Builder::system()).await?, "org.freedesktop.login1");
        let logind = Proxy::new(&bus, service, "/org/freedesktop/login1", "org.freedesktop.login1.Manager").await?;
        let reason = format!("The sandbox {name} is working");
        let lock: zbus::OwnedFd = logind.call("Inhibit", &("idle", "vmrun", reason, "block")).await?;
        Ok(lock.into())
    })
}
