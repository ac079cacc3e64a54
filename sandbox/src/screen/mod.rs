//! What a guest may draw on the user's terminal, and how that is drawn again for one who attaches.

mod filter;
mod replay;

pub use self::filter::Filter;
pub(crate) use self::replay::Replay;
