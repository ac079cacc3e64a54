//! Sandboxes: their settings, their state on disk, and the processes that run one.
//!
//! The command that the user typed calls [`prepare`] and then [`supervisor::Connection::open`]. The supervisor, the
//! VMM, the emulator and the gateway are all this same program, started again through [`role`].

pub mod access;
pub mod account;
pub mod agent;
pub mod checkpoint;
pub mod choices;
mod confine;
mod copy;
mod desktop;
pub mod detect;
pub mod doctor;
mod engine;
mod exchange;
mod folders;
mod guest_files;
mod handle;
mod image;
mod loans;
mod log;
pub mod machine;
mod network;
mod prepare;
pub mod role;
pub mod screen;
pub mod secrets;
pub mod settings;
pub mod shares;
pub mod state;
mod stored;
pub mod supervisor;
mod tail;
pub mod timing;
mod unpack;

pub use vmrun_rootfs::{Progress, Size};

pub use crate::engine::Engine;
pub use crate::folders::Folders;
pub use crate::handle::{Handle, Probe, Status, current_project, resume_command};
pub use crate::image::{AgentUpdate, cache, update_agents, update_base};
pub use crate::network::{Logged, Place, Trouble};
pub use crate::prepare::{NoCredential, Prepared, Results, Review, Task, Which, Wish, prepare};

/// An error with a next step. The command line prints the step on a line of its own.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Advice {
    pub message: String,
    pub hint: String,
}

fn advise(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    Advice::new(message, hint).into()
}

impl Advice {
    fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: hint.into() }
    }

    /// Any error as its chain of causes, with the next step if it has one.
    pub fn of(error: &anyhow::Error) -> Self {
        let hint = error.downcast_ref::<Self>().map(|advice| advice.hint.clone());
        Self { message: format!("{error:#}"), hint: hint.unwrap_or_default() }
    }
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

/// A word that a shell reads back as it is.
pub fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|character| character.is_alphanumeric() || "/._-+:@".contains(character));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

pub fn since_epoch() -> std::time::Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}
