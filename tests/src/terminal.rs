//! Runs vmrun on a pseudo-terminal, as a person would.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::user::{User, setting};

pub struct Terminal {
    master: File,
    child: Child,
    output: Arc<Mutex<Vec<u8>>>,
    screen: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    pub fn open(user: &User, rows: u16, columns: u16, arguments: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let slave = || ioctl_tiocgptpeer(&master, flags).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let mut command = user.command("setsid");
        command
            .args(["--ctty", &setting("VMRUN_TEST_PROGRAM")])
            .args(user.arguments(arguments))
            .env("TERM", "xterm-256color");
        let child = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();

        let terminal = Self {
            master,
            child,
            output: Arc::default(),
            screen: Arc::new(Mutex::new(vt100::Parser::new(rows.try_into().unwrap(), columns.try_into().unwrap(), 0))),
        };
        let (mut source, output, screen) =
            (terminal.master.try_clone().unwrap(), terminal.output.clone(), terminal.screen.clone());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                output.lock().unwrap().extend(&buffer[..length]);
                screen.lock().unwrap().process(&buffer[..length]);
            }
        });
        terminal
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// What the kernel does to vmrun when its terminal's window is closed.
    pub fn hang_up(&mut self) {
        crate::processes::signal(self.child.id(), rustix::process::Signal::HUP);
        self.exit_code();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    pub fn screen(&self) -> String {
        self.screen.lock().unwrap().screen().contents()
    }

    /// All that was ever written, escapes included.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap()).into()
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let mut polls_since_exit = 0;
        crate::eventually(text, || {
            polls_since_exit += u32::from(self.child.try_wait().unwrap().is_some());
            assert!(polls_since_exit < 50, "vmrun exited without showing {text:?}:\n{}", self.screen());
            self.screen().contains(text).then_some(())
        });
    }

    pub fn echoes(&self) -> bool {
        tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ECHO)
    }

    /// How many typed bytes the next program on this terminal would read.
    pub fn unread_input(&self) -> u64 {
        let slave = ioctl_tiocgptpeer(&self.master, OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        rustix::io::ioctl_fionread(slave).unwrap()
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        crate::eventually("vmrun to exit", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the screen:\n{}", self.screen());
        }
        let _ = (self.child.kill(), self.child.wait());
    }
}
